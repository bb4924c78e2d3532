"""Whole videos, from prompt and seed, against upstream's."""

import json

import pytest
import torch
from safetensors.torch import load_file

from flowgen.engine.run import Run
from flowgen.models.registry import MODELS
from flowgen.models.skyreels.settings import SamplerSettings
from tests.support import assert_close, settings_for

CASES = [
    "sync",
    "sync_no_guidance_fps16",
    "async_full",
    "async_causal",
    "two_windows_full",
    "two_windows_causal",
    "three_windows_sync",
    "truncated_prefix",
    "paper_full",
    "paper_causal",
]


def generate(skyreels, model, name, device, policy="none", **overrides):
    case = json.loads((skyreels / "cases.json").read_bytes())[name]["settings"]
    sampler = {f"sampler.{k}": case[k] for k in SamplerSettings.model_fields if case[k] is not None}
    settings = settings_for(
        prompt=case["prompt"],
        negative=case["negative_prompt"],
        frames=case["num_frames"],
        steps=case["num_inference_steps"],
        guidance=case["guidance_scale"],
        **{key: case[key] for key in ("seed", "width", "height", "fps")},
        policy=policy,
        overrides=sampler | overrides,
    )
    run = Run(device, torch.float32, model.transformer.config.head_dim)
    return list(model.generate(settings, run))


def assert_latents(segments, expected):
    assert len(segments) == sum(key.startswith("latents.") for key in expected)
    for number, segment in enumerate(segments):
        assert_close(segment.latents, expected[f"latents.{number}"], 1e-3)


def assert_video(segments, expected):
    assert_latents(segments, expected)
    frames = torch.cat([segment.frames for segment in segments]).int()
    assert_close(frames, expected["frames"].int(), 1)
    assert (frames != expected["frames"]).float().mean() < 0.01


def test_every_case_without_an_image_or_clip_is_listed(skyreels):
    cases = json.loads((skyreels / "cases.json").read_bytes())
    assert {name for name, case in cases.items() if not case["inputs"]} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_video(skyreels, tiny, device, name):
    expected = load_file(skyreels / f"cases/{name}.safetensors")
    assert_video(generate(skyreels, tiny, name, device), expected)


def test_original_layout(skyreels, original_layout, device):
    model = MODELS["skyreels"].with_weights(original_layout).load(device, torch.float32)
    expected = load_file(skyreels / "cases/two_windows_causal.safetensors")
    assert_video(generate(skyreels, model, "two_windows_causal", device), expected)


@pytest.mark.parametrize("name", ["two_windows_causal", "paper_causal"])
def test_frozen_kv(skyreels, tiny, device, name):
    segments = generate(skyreels, tiny, name, device, "flowcache", **{"cache.threshold": 0})
    assert_latents(segments, load_file(skyreels / f"frozen_kv/{name}.safetensors"))


@pytest.mark.parametrize("policy", ["teacache", "flowcache", "motioncache"])
def test_a_cache_that_reuses_nothing_is_the_plain_sampler(skyreels, tiny, device, policy):
    exact = {"cache.threshold": 0, "cache.finished_kv": "exact"}
    segments = generate(skyreels, tiny, "two_windows_causal", device, policy, **exact)
    assert_video(segments, load_file(skyreels / "cases/two_windows_causal.safetensors"))
