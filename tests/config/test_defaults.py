"""Every default is a configuration that someone has published, and `--final` reaches it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from flowgen import Generator, InputError, Listener
from flowgen.io.inputs import Inputs
from tests.support import PROMPT, ROOT, FlopCount, ffmpeg, read_video, settings_for, warnings_for

SIZE = {"width": 32, "height": 32}
OTHER = "a blue square moves up over sand"
UPSTREAM = ("teacache-slow", 30, 6, "full", 0, 1, 8)
PAPERS = ("motioncache-slow", 50, 6, "block_causal", 5, 5, 8)


def configuration(*model, **options):
    settings = settings_for(*model, **options)
    own = (settings.sampler.attention, settings.sampler.ar_step, settings.sampler.causal_block_size)
    return settings.policy, settings.steps, settings.guidance, *own, settings.sampler.shift


def picture():
    Image.new("RGB", (32, 32), "green").save("start.png")
    return "start.png"


@pytest.mark.parametrize("inputs", ["image", "end_image", "image end_image"])
@pytest.mark.parametrize("model", ["skyreels", "skyreels-14b"])
def test_a_picture_takes_upstreams_sampler_without_a_warning(model, inputs):
    files = dict.fromkeys(inputs.split(), "a.png")
    assert configuration(model, **files) == UPSTREAM
    assert warnings_for(model, **files) == ""
    assert configuration(model, policy="none", **files)[1:] == UPSTREAM[1:]


def test_text_takes_the_papers_sampler_only_on_the_model_that_they_measured():
    assert configuration("skyreels") == configuration("skyreels", video="a.mp4") == PAPERS
    assert configuration("skyreels-14b") == UPSTREAM
    assert warnings_for("skyreels-14b").count(".") == 1  # one note, and no warning of tuning
    assert configuration("skyreels-14b", policy="motioncache") == PAPERS
    assert settings_for(overrides={"sampler.attention": "full"}).policy == "teacache-slow"


def test_magi_is_cached_by_default_only_where_that_is_published():
    assert settings_for("magi").policy == settings_for("magi", video="a").policy == PAPERS[0]
    assert settings_for("magi", image="a.png").policy == "none"
    for model in ("magi-base", "magi-24b", "magi-24b-base"):
        assert settings_for(model).policy == "none" and "auto is faster" in warnings_for(model)


def test_a_value_that_the_user_gives_replaces_only_its_own_default():
    assert configuration(image="a", steps=20) == (UPSTREAM[0], 20, *UPSTREAM[2:])
    assert settings_for(image="a", overrides={"sampler.ar_step": 2}).sampler.ar_step == 2
    masked = {"sampler.attention": "block_causal", "sampler.causal_block_size": 1}
    assert "maintainers say" in warnings_for(image="a", overrides=masked)


@pytest.mark.parametrize("policy", ["flowcache-slow", "motioncache-slow"])
def test_a_policy_for_each_chunk_keeps_chunks_of_five_with_the_picture_clean(generator, policy):
    assert configuration(image="a", policy=policy) == (policy, *PAPERS[1:])
    assert "unpublished" in warnings_for(image="a", policy=policy)

    options = SIZE | {"image": picture(), "steps": 16, "frames": 37, "policy": policy}
    generator.generate(PROMPT, save_latents="a.safetensors", **options)
    generator.generate(PROMPT, save_latents="b.safetensors", **options | {"policy": "none"})
    ours, upstream = (load_file(f"{name}.safetensors")["latents.0"] for name in "ab")
    assert torch.equal(ours[:, 0], upstream[:, 0])


def test_the_flops_of_a_chunk_with_a_clean_picture_are_those_executed(generator):
    tokens = {"cache.warmup_steps": 1, "cache.phase1_steps": 1, "cache.min_share": 0}
    tokens |= {"cache.polynomial": [0.1], "cache.threshold": 0.17, "engine.preview": False}
    options = SIZE | {"image": picture(), "steps": 8, "frames": 37, "policy": "motioncache"}
    count = FlopCount()

    class Counting(Listener):
        denoised, at = 0, None

        def stage(self, name):
            self.denoised += 0 if self.at is None else count.flops - self.at
            self.at = count.flops if name == "denoise" else None

    with count:
        report = generator.generate(
            PROMPT, overrides=tokens, listener=(own := Counting()), **options
        )
    assert any(0 < share < 1 for share in report["reuse"]["chunks"][0]["computed"])
    assert own.denoised == pytest.approx(report["pflops"]["executed"] * 1e15, rel=1e-9)


def test_magi_continues_a_clip_from_one_whole_chunk_and_the_papers_from_32_frames():
    assert settings_for("magi", video="a.mp4").clip_frames == 24
    papers = ROOT.joinpath("presets/papers.yaml").read_text()
    assert papers.count("sampler.prefix_frames: 32") == 3


@pytest.mark.parametrize(
    ("size", "matrix"), [("1280x720", "bt709"), ("720x1280", "bt709"), ("720x576", "bt601")]
)
def test_a_clip_without_colour_tags_is_read_as_players_read_it(generator, size, matrix):
    untagged = f"format=rgb24,scale=out_color_matrix={matrix},setparams=colorspace=unknown"
    source = ("-f", "lavfi", "-i", f"color=0xe71917:s={size}:d=1,format=rgb24")
    ffmpeg(*source, "-vf", untagged, "-pix_fmt", "yuv420p", "-preset", "ultrafast", "a.mp4")
    assert Inputs({"video": "a.mp4"}).clip.untagged

    def read(**options):
        request = generator._pipeline.request(PROMPT, SIZE | {"video": "a.mp4"} | options)
        return np.abs(request.input_frames.video[0, 16, 16] - np.array([231, 25, 23])).max()

    assert read() <= 2
    assert read(clip_matrix={"bt601": "bt709", "bt709": "bt601"}[matrix]) > 10


@pytest.mark.parametrize(
    ("model", "start", "lengths"),
    [
        ("skyreels-mini", {"image": "start.png"}, (9, 21)),
        ("skyreels-mini", {"steps": 16}, (17, 57)),
        ("magi-mini", {"steps": 16}, (24, 72)),
    ],
)
def test_the_final_video_is_that_of_the_same_commands_without_draft(model, start, lengths):
    picture()
    generator, cut = Generator(model), (lengths[1] + lengths[0]) / 2 / 24 + 0.05

    def commands(draft):
        first = generator.generate(
            PROMPT, frames=lengths[0], draft=draft, lossless=True, **SIZE | start
        )
        longer = generator.generate(from_=first, frames=lengths[1])
        return generator.generate(OTHER, from_=longer, redo_from=cut)

    draft = commands(draft=True)
    final = generator.generate(from_=draft["video"]["path"], final=True)
    expected = commands(draft=False)
    assert final["latents"] == expected["latents"] != draft["latents"]
    assert draft["settings"]["sampler"] == final["settings"]["sampler"]
    assert torch.equal(*(read_video(each["video"]["path"]) for each in (final, expected)))
    with pytest.raises(InputError, match="not a draft"):
        generator.dry_run(from_=final, final=True)


def test_a_draft_of_a_finished_video_goes_back_to_its_policy(generator):
    made = generator.dry_run(PROMPT, policy="flowcache-fast", frames=17, **SIZE)
    draft = json.loads(json.dumps(generator.dry_run(from_=made, draft=True)))
    assert draft["policy"] == "auto"
    assert generator.dry_run(from_=draft, final=True)["latents"] == made["latents"]
    with pytest.raises(InputError, match="Give it --from"):
        generator.dry_run(PROMPT, final=True)


def test_a_record_names_what_the_user_chose_through_a_draft_and_a_batch(generator):
    small = {"width": 32, "height": 32, "seconds": 0.5, "overrides": {"sampler.shift": 8}}
    typed = ["frames", "height", "sampler.shift", "width"]
    draft = generator.generate(PROMPT, draft=True, **small)
    assert draft["chosen"] == typed
    assert generator.dry_run(from_=draft, final=True, seed=3)["chosen"] == sorted([*typed, "seed"])
    assert generator.dry_run(**draft["settings"])["chosen"] is None

    Path("rows.csv").write_text(f"prompt,output,steps\n{PROMPT},a.mp4,4\n")
    generator.batch("rows.csv", "out", **small)
    assert generator.dry_run(from_="out/a.mp4")["chosen"] == sorted([*typed, "steps"])


@pytest.mark.parametrize(
    ("chosen", "policy", "steps"),
    [
        ({}, "teacache-slow", 30),
        ({"steps": 50}, "teacache-slow", 50),
        ({"policy": "motioncache-slow"}, "motioncache-slow", 50),
    ],
)
def test_a_choice_that_equals_a_default_holds_when_a_picture_is_added(
    generator, chosen, policy, steps
):
    Image.new("RGB", (32, 32)).save("start.png")
    first = generator.dry_run(PROMPT, width=32, height=32, frames=17, **chosen)
    settings = generator.dry_run(from_=first, image="start.png")["settings"]
    assert (settings["policy"], settings["steps"]) == (policy, steps)

    del first["chosen"]  # as in the records of earlier releases
    settings = generator.dry_run(from_=first, image="start.png")["settings"]
    assert (settings["policy"], settings["steps"]) == ("teacache-slow", 30)


def test_a_chosen_budget_outlasts_the_preset_that_has_the_same_one():
    magi = Generator("magi-mini")
    budgets = []
    for chosen in ({}, {"kv_budget": 2}):
        first = magi.dry_run(PROMPT, policy="flowcache-fast", frames=168, **chosen)
        assert first["settings"]["kv"]["budget"] == 2
        budgets.append(magi.dry_run(from_=first, policy="none")["settings"]["kv"]["budget"])
    assert budgets == [None, 2]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_chosen_policy_outlasts_a_draft_and_a_picture(generator, is_recorded):
    Image.new("RGB", (32, 32)).save("start.png")
    policies = []
    for chosen in ({}, {"policy": "flowcache-fast"}):
        first = generator.dry_run(PROMPT, frames=17, **SIZE, **chosen)
        draft = generator.dry_run(from_=first, draft=True)
        draft["chosen"] = draft["chosen"] if is_recorded else None
        policies.append(generator.dry_run(from_=draft, final=True, image="start.png")["policy"])
    assert policies == ["teacache-slow", "flowcache-fast"]


def test_a_chosen_cache_setting_goes_to_the_default_policy_of_a_picture(generator):
    Image.new("RGB", (32, 32)).save("start.png")
    own = {"frames": 17, "overrides": {"cache.warmup_steps": 3}, **SIZE}
    again = generator.dry_run(from_=generator.dry_run(PROMPT, **own), image="start.png")
    assert again["settings"] == generator.dry_run(PROMPT, image="start.png", **own)["settings"]
    assert again["settings"]["cache"]["warmup_steps"] == 3


@pytest.mark.parametrize(
    ("earlier", "change", "attention"),
    [
        ({"overrides": {"sampler.attention": "block_causal"}}, {"end_image": "end.png"}, "full"),
        ({"policy": "motioncache-slow"}, {"end_image": "end.png"}, "full"),
        ({"overrides": {"sampler.attention": "full"}}, {"policy": "flowcache"}, "block_causal"),
        ({"overrides": {"sampler.attention": "full"}}, {"kv_budget": 2}, "block_causal"),
    ],
)
def test_an_earlier_choice_gives_way_with_a_warning_if_a_new_option_rules_it_out(
    generator, earlier, change, attention
):
    Image.new("RGB", (32, 32)).save("end.png")
    first = generator.dry_run(PROMPT, frames=17, **SIZE, **earlier)
    report = generator.dry_run(from_=first, **change)
    assert report["settings"]["sampler"]["attention"] == attention
    assert report["chosen"] == sorted(["frames", *SIZE, *(k.replace("kv_", "kv.") for k in change)])
    assert any("another sampler" in warning for warning in report["warnings"])
