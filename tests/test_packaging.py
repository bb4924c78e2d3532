"""The wheel and the scripts."""

import subprocess
import sys
import zipfile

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
