"""The wheel and the scripts."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from typer.testing import CliRunner

from flowgen.cli.app import app
from tests.support import PROMPT, QUICK_FLAGS, ROOT, flowgen, read_video


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_wheel_works_outside_the_checkout(tmp_path):
    assert python("hatchling", "build", "-t", "wheel", "-d", tmp_path).returncode == 0
    (wheel,) = tmp_path.glob("flowgen-*-py3-none-any.whl")
    assert wheel.stat().st_size < 15e6
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    site = {"PYTHONPATH": str(tmp_path / "site")}
    result = flowgen("generate", *QUICK_FLAGS, "--policy=motioncache-fast", PROMPT, env=site)
    assert len(read_video(result.stdout.strip())) == 17
    assert flowgen("download", "magi-mini", env=site).stdout.startswith(site["PYTHONPATH"])


@pytest.mark.parametrize(
    ("table", "rows"),
    [
        ("flowcache-skyreels", 5),
        ("motioncache-skyreels", 7),
        ("flowcache-magi", 5),
        ("motioncache-magi", 7),
        ("flowcache-physics", 4),
    ],
)
def test_each_row_of_the_papers_tables_is_a_valid_batch(table, rows, tmp_path):
    (tmp_path / "p.csv").write_text("prompt,output\na,0001_a" if "physics" in table else "a")
    slurm = {"SLURM_ARRAY_TASK_ID": "0", "FLOWGEN": "echo"}
    script = ["scripts/tables/run.sbatch", table, tmp_path / "p.csv", "results", "--dry-run"]
    lines = subprocess.check_output(
        script, cwd=ROOT, env=os.environ | slurm, text=True
    ).splitlines()
    summaries = [json.loads(CliRunner().invoke(app, line.split()).stdout) for line in lines]
    assert len({summary["output_dir"] for summary in summaries}) == rows
    assert len({summary["pflops"]["remaining"]["no_reuse"] for summary in summaries}) == 1
