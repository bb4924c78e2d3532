"""`Generator.stream`: frames as arrays, with no file."""

import gc
import weakref

import numpy as np
import pytest
import torch

from flowgen import Generator, InputError, Listener
from flowgen.attention.kv_cache import KVCache
from tests.support import PROMPT, QUICK, files_under, read_video

LONG = QUICK | {"frames": 70}


@pytest.fixture(scope="module")
def magi():
    return Generator("magi-mini", device="cpu")


@pytest.mark.parametrize("model", ["generator", "magi"])
def test_it_gives_the_frames_of_the_mp4_and_needs_no_ffmpeg(request, model, monkeypatch, tmp_path):
    generator = request.getfixturevalue(model)
    with monkeypatch.context() as patch:
        patch.setattr("flowgen.io.mp4.start_ffmpeg", None)
        parts = list(stream := generator.stream(PROMPT, **LONG))
    assert files_under(tmp_path) == [] and torch.is_grad_enabled()
    report = generator.generate(PROMPT, lossless=True, **LONG)
    pixels = np.concatenate([part.pixels for part in parts])
    assert np.array_equal(pixels, read_video(report["video"]["path"]))
    assert [part.start for part in parts[1:]] == [p.start + len(p.pixels) for p in parts[:-1]]
    assert stream.report["pflops"] == report["pflops"] and stream.report["video"]["path"] is None


def test_frames_come_before_the_denoising_ends(magi):
    parts = list(magi.stream(PROMPT, **LONG))
    assert [(part.start, len(part.pixels)) for part in parts] == [(0, 24), (24, 24), (48, 22)]
    assert 0 < parts[0].progress < parts[1].progress < parts[2].progress == 1


def test_a_kept_clip_comes_first(magi):
    magi.generate(PROMPT, output="clip.mp4", lossless=True, **QUICK | {"frames": 32})
    parts = list(magi.stream(PROMPT, video="clip.mp4", keep_clip=True, **QUICK))
    pixels = np.concatenate([part.pixels for part in parts])
    assert len(pixels) == 32 + 17 and np.array_equal(pixels[:32], read_video("clip.mp4"))


def test_stop_ends_it_within_a_step(magi):
    class Stopper(Listener):
        def progress(self, fraction):
            heard.append(fraction)
            stream.stop()

    heard, stream = [], magi.stream(PROMPT, listener=Stopper(), **LONG)
    assert (list(stream), len(heard), stream.report) == ([], 1, None)


def test_leaving_early_frees_the_kv_cache(magi, monkeypatch):
    caches, create = [], KVCache.__init__
    monkeypatch.setattr(
        KVCache,
        "__init__",
        lambda own, *more: caches.append(weakref.ref(own)) or create(own, *more),
    )
    gc.disable()
    try:
        with magi.stream(PROMPT, **LONG) as stream:
            assert next(stream).start == 0 and caches[0]() is not None
        assert caches[0]() is None and list(stream) == []
    finally:
        gc.enable()


def test_bad_settings_are_refused_at_the_call(magi):
    with pytest.raises(InputError, match="multiple of 16"):
        magi.stream(PROMPT, width=33)
