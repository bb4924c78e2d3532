"""Each part of SkyReels against upstream's output on tiny random weights."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from flowgen.models.skyreels.schedule import Window, flow_sigmas
from flowgen.models.skyreels.solver import UniPC
from flowgen.models.skyreels.spec import NEGATIVE_PROMPT
from flowgen.models.wan.tokenizer import clean
from flowgen.models.wan.transformer import Transformer, rotary_table
from tests.support import assert_close

TOLERANCE = 1e-4


def read(skyreels, name, device="cpu"):
    described = json.loads((skyreels / f"{name}.json").read_bytes())
    return described, load_file(skyreels / f"{name}.safetensors", device=str(device))


@pytest.mark.parametrize("name", ["prompt", "negative", "empty", "messy", "long"])
def test_text(skyreels, tiny, name):
    cases, tensors = read(skyreels, "text")
    case = cases[name]
    assert clean(case["text"]) == case["cleaned"]
    ids = tiny.tokenizer.ids(case["text"])
    assert ids + [0] * (512 - case["tokens"]) == tensors[f"{name}.ids"].tolist()
    # Beside a prompt of another length, as the two branches are.
    embeds = tiny.text_encoder.encode([ids, [5] * 30])[0]
    assert_close(F.pad(embeds, (0, 0, 0, 512 - len(ids))), tensors[f"{name}.embeds"], TOLERANCE)
    assert bool(tiny.tokenizer.check({"prompt": case["text"]})) == (name == "long")


def test_default_negative_prompt(skyreels):
    assert read(skyreels, "text")[0]["negative"]["text"] == NEGATIVE_PROMPT


def run_forward(skyreels, transformer, name, device):
    cases, tensors = read(skyreels, "forward", device)
    texts, embeds = read(skyreels, "text", device)
    case, x = cases[name], tensors[f"{name}.x"]
    rows, columns = x.shape[2] // 2, x.shape[3] // 2
    span = (case["causal_block_size"] or x.shape[1]) * rows * columns

    def attend(layer, queries, keys, values):
        parts = [
            F.scaled_dot_product_attention(part, keys[:, :, : n * span], values[:, :, : n * span])
            for n, part in enumerate(queries.split(span, dim=2), start=1)
        ]
        return torch.cat(parts, dim=2)

    fps = 16 if case["fps_index"] == 0 else 24
    embedding, modulation = transformer.time(tensors[f"{name}.t"][None], fps)
    text = transformer.text([embeds[f"{case['text']}.embeds"][: texts[case["text"]]["tokens"]]])
    rotation = rotary_table(x.shape[1], rows, columns, transformer.config.head_dim).to(device)
    hidden = transformer(transformer.embed(x[None]), modulation, rotation, text, attend)
    return transformer.velocity(hidden, embedding, rows)[0], tensors[f"{name}.out"]


@pytest.mark.parametrize(
    "name",
    ["full_uniform", "full_per_frame", "causal_block2", "causal_block1", "fps16", "single_frame"],
)
def test_forward(skyreels, tiny, device, name):
    assert_close(*run_forward(skyreels, tiny.transformer, name, device), TOLERANCE)


def test_forward_without_fps_branch(skyreels, tiny, device):
    transformer = Transformer(replace(tiny.transformer.config, fps_branch=False)).to(device)
    state = tiny.transformer.state_dict()
    transformer.load_state_dict({k: v for k, v in state.items() if not k.startswith("fps_")})
    assert_close(*run_forward(skyreels, transformer, "no_fps_branch", device), TOLERANCE)


def test_forward_in_bfloat16_follows_the_precision_rules(skyreels, tiny_spec, device):
    transformer = tiny_spec.load(device, torch.bfloat16).transformer
    dtypes = {name: tensor.dtype for name, tensor in transformer.state_dict().items()}
    for name in ("time_projection.1.weight", "fps_embedding.weight", "head.head.weight"):
        assert dtypes[name] == torch.float32
    for name in (
        "blocks.0.ffn.0.weight",
        "blocks.0.self_attn.qkv.weight",
        "patch_embedding.weight",
    ):
        assert dtypes[name] == torch.bfloat16
    assert all(torch.equal(t, t.bfloat16().to(t.dtype)) for t in transformer.parameters())
    velocity, expected = run_forward(skyreels, transformer, "full_per_frame", device)
    assert velocity.dtype == torch.float32
    assert (velocity - expected).norm() / expected.norm() < 0.02


def test_vae(skyreels, tiny, device):
    tensors = load_file(skyreels / "vae.safetensors", device=str(device))
    assert_close(tiny.vae.decode(tensors["decode.latents"]), tensors["decode.pixels"], TOLERANCE)
    pixels = tensors["encode.frames"].permute(3, 0, 1, 2) / 127.5 - 1
    assert_close(tiny.vae.encode(pixels), tensors["encode.latents"], TOLERANCE)


def test_schedules(skyreels):
    cases, tensors = read(skyreels, "schedules")
    assert len(cases) == 8
    for name, case in cases.items():
        sigmas, levels = flow_sigmas(case["steps"], case["shift"])
        assert_close(torch.tensor(sigmas), tensors[f"{name}.sigmas"], 1e-7)
        assert list(levels) == tensors[f"{name}.timesteps"].tolist()

        block, lag = case["causal_block_size"], min(case["ar_step"], case["steps"])
        chunks, prefix = case["latent_frames"] // block, case["prefix_frames"] // block
        window = Window(chunks, prefix, block, lag, levels, prefix_noise=0)
        assert window.iterations == case["iterations"]
        for index in range(window.iterations):
            assert window.timesteps(index) == tensors[f"{name}.matrix"][index, ::block].tolist()
            updated = tensors[f"{name}.update"][index, ::block].nonzero()[:, 0].tolist()
            counters = tensors[f"{name}.index"][index, ::block].tolist()
            assert window.iteration(index, 1).steps == {c: counters[c] - 1 for c in updated}


def test_solver(skyreels):
    tensors = read(skyreels, "schedules")[1]
    solver, x = UniPC(flow_sigmas(8, 8)[0]), tensors["solver.start"]
    for velocity, expected in zip(
        tensors["solver.velocity"], tensors["solver.expected"], strict=True
    ):
        x = solver.step(x, velocity)
        assert_close(x, expected, TOLERANCE)
