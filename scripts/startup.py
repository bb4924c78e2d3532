"""Time `flowgen --help` and a refusal against the imports that any such program needs.

    python -m scripts.startup

Each is a new process. The first round also compiles bytecode, as an installation does.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 21
FLOWGEN = str(Path(sys.executable).with_name("flowgen"))
LEAST = "import typer\ndef main(width: int): raise typer.BadParameter('no')\ntyper.run(main)"
COMMANDS = {
    "import typer, rich, pydantic": [sys.executable, "-c", "import typer, rich, pydantic"],
    # rich and pydantic load almost nothing until one of their names is used.
    "The same, with Console and BaseModel": [
        *(sys.executable, "-c"),
        "import typer; from rich.console import Console; from pydantic import BaseModel",
    ],
    "A three-line typer program refuses": [sys.executable, "-c", LEAST, "500"],
    "flowgen --help": [FLOWGEN, "--help"],
    "flowgen generate --width 500 x": [FLOWGEN, "generate", "--width", "500", "x"],
}


def main() -> None:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    seconds: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for _ in range(1 + ROUNDS):
        for name, command in COMMANDS.items():
            started = time.perf_counter()
            subprocess.run(command, capture_output=True, env=environment, check=False)
            seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(own[1:]) for name, own in seconds.items()}
    bare, used, *_ = medians.values()
    print("| Process | Median ms | Times the first | Times the second |\n|---|--:|--:|--:|")
    for name, own in medians.items():
        print(f"| {name} | {1000 * own:.0f} | {own / bare:.2f} | {own / used:.2f} |")


if __name__ == "__main__":
    main()
