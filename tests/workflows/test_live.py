"""Steering a video while it is made, and playing it through standard output."""

import json
import os
import pty
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from flowgen import Generator, InputError, Listener
from flowgen.engine.steering import Steering
from flowgen.models.base import MODELS
from tests.support import PROMPT, QUICK_FLAGS, ROOT, flowgen, read_video, settings_for

SMALL = {"width": 32, "height": 32}
FLAGS = ["generate", "--model=forcing-mini", "--width=32", "--height=32", PROMPT]


@pytest.fixture(scope="module")
def mini():
    return Generator("forcing-mini", device="cpu")


def switches(report):
    return [(each["frame"], each["prompt"]) for each in report["prompts"]]


def start(*arguments, **streams):
    command = [sys.executable, "-m", "flowgen", *arguments]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **streams)


def test_a_prompt_from_another_thread_acts_from_the_next_chunk_and_the_report_repeats_it(mini):
    pixels, stream = [], mini.stream(PROMPT, frames=237, prompt_at={4: "down", 9: "left"}, **SMALL)
    for frames in stream:
        pixels.append(frames.pixels)
        if frames.start == 21:
            thread = threading.Thread(target=stream.set_prompt, args=["up"])
            thread.start()
            thread.join()
        if frames.start == 69:
            stream.finish()
    report = stream.report
    assert switches(report) == [(0, PROMPT), (33, "up"), (69, "down")]
    assert report["video"]["frames"] == 81 and report["frames_per_second"] > 0
    assert report["pflops"]["executed"] == report["pflops"]["no_reuse"]
    again = mini.stream(from_=report)
    assert np.array_equal(np.concatenate([f.pixels for f in again]), np.concatenate(pixels))


def test_typed_lines_make_a_video_that_is_kept_repeated_and_extended(mini):
    typed = "\ufeffup\r\n\r\n  moves down \r\n".encode()
    with start(*FLAGS, "--interactive", "-o", "a.mp4", "--lossless", stdin=subprocess.PIPE) as run:
        run.communicate(typed)
    report = json.loads(Path("a.json").read_bytes())
    assert switches(report) == [(0, PROMPT), (9, "up"), (21, "moves down")]
    assert 0 < report["first_frame_s"] < report["latency_s"]["total"]
    assert len(read_video("a.mp4")) == 33 and not Path("a.mp4.unfinished").exists()
    mini.generate(from_="a.mp4", output="b.mp4")
    assert torch.equal(read_video("a.mp4"), read_video("b.mp4"))


def test_the_latents_of_a_steered_video_are_stored_under_its_record(mini):
    mini.generate(PROMPT, interactive=["up"], output="a.webm", metadata=True, **SMALL)
    Path("a.json").unlink()
    report = mini.generate(from_="a.webm", frames=45)
    assert report["reused"] == {"frames": 21, "replayed": None}
    assert switches(report) == [(0, PROMPT), (9, "up")]


def test_a_steered_video_resumes_with_its_prompts_and_no_other_command_takes_its_state(mini):
    class Cut(Listener):
        def steered(self, seconds, prompt):
            if prompt == "left":
                raise KeyboardInterrupt

    options = SMALL | {"frames": 69, "fps": 240, "lossless": True, "output": "a.mp4"}
    with pytest.raises(KeyboardInterrupt):
        mini.generate(PROMPT, interactive=["up", "down", "left"], listener=Cut(), **options)
    with pytest.raises(KeyboardInterrupt):
        plain = type("Stop", (Listener,), {"progress": lambda *_: Cut().steered(0, "left")})
        mini.generate(PROMPT, listener=plain(), **options)
    report = mini.generate(PROMPT, interactive=["up", "down", "right"], **options)
    assert report["resumed"] and [at for at, _ in switches(report)] == [0, 9, 21, 33]
    mini.generate(PROMPT, interactive=["up", "down", "right"], **options | {"output": "b.mp4"})
    assert torch.equal(read_video("a.mp4"), read_video("b.mp4"))


def test_a_steered_video_stays_near_the_time_that_has_passed(mini):
    def lines():
        begun.wait()
        time.sleep(1)
        yield "up"

    class Heard(Listener):
        def progress(self, fraction):
            begun.set()

    begun, started = threading.Event(), time.monotonic()
    report = mini.generate(PROMPT, interactive=lines(), listener=Heard(), **SMALL)
    assert report["video"]["frames"] / 16 < time.monotonic() - started + 3


def test_typed_lines_leave_planned_prompts_in_place_and_are_checked_like_them(mini):
    lines = ["up", "(down:1.3) " + "red " * 600]
    report = mini.generate(PROMPT, interactive=lines, prompt_at={1: "right", 100: "up"}, **SMALL)
    assert switches(report) == [(0, PROMPT), (9, "up"), (21, "right"), (33, lines[1].strip())]
    assert sorted(report["warnings"]) == sorted(
        mini.generate(from_=report, redo_from=0, seed=0)["warnings"]
    )
    assert "reads the first 511" in " ".join(report["warnings"])
    assert report["estimate_s"]["low"] is None


def test_sampling_waits_until_a_player_has_shown_the_kept_frames():
    settings = settings_for("forcing-mini")
    steering = Steering(MODELS["forcing-mini"], settings, paced=True)
    steering.sent(9 / 16)
    assert not steering.is_early
    steering.sent(20)
    assert steering.is_early
    steering.set_prompt("up")
    steering.abandon()
    assert not steering.is_early and steering.ends_after(1)


def test_only_this_family_is_steered(mini, generator):
    with pytest.raises(InputError, match=r"cannot be steered.*longlive"):
        generator.generate(PROMPT, interactive=[])
    with pytest.raises(InputError, match="cannot be steered"):
        generator.stream(PROMPT).set_prompt("up")
    with pytest.raises(InputError, match="1 to 20,000 characters"):
        mini.stream(PROMPT).set_prompt(" ")


def test_standard_output_gets_the_frames_of_the_kept_file():
    with Path("piped.mp4").open("wb") as file:
        start("generate", *QUICK_FLAGS, PROMPT, "-o", "-", "--lossless", stdout=file).wait()
    (kept,) = Path("outputs").glob("*.mp4")
    assert torch.equal(read_video("piped.mp4"), read_video(kept))


def test_frames_arrive_while_the_video_goes_on_and_a_closed_player_ends_it():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with start(*FLAGS, "--interactive", "-o", "-", **pipes) as run:
        received = b""
        while received.count(b"moof") < 12:
            received += os.read(run.stdout.fileno(), 4096)
        run.stdout.close()
        log = run.stderr.read().decode()
    assert run.returncode == 0 and "Traceback" not in log
    assert "The player has closed, so the video ends here." in log.splitlines()
    (kept,) = Path("outputs").glob("*.mp4")
    assert 21 <= len(read_video(kept)) < 1000


def test_a_stream_is_not_written_to_a_terminal_or_mixed_with_a_report():
    reader, terminal = pty.openpty()
    with start(*FLAGS, "-o", "-", stdout=terminal, stderr=subprocess.PIPE) as run:
        assert b"ffplay -" in run.stderr.read()
    os.close(reader), os.close(terminal)
    assert "Leave out --json" in flowgen(*FLAGS, "-o", "-", "--json").stderr
