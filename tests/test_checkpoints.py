"""Loading: shards, repacks, and each way in which a checkpoint is wrong."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file

from flowgen import Generator, InputError, RunError
from flowgen.models.tensor_files import TensorFiles
from tests.support import PROMPT, QUICK, files_under

TRANSFORMER = "transformer/diffusion_pytorch_model.safetensors"
TEXT = "text_encoder/model.safetensors"
VAE = "vae/diffusion_pytorch_model.safetensors"


def change_tensors(path, changes):
    tensors = load(path.read_bytes()) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard(path):
    tensors = list(load(path.read_bytes()).items())
    path.unlink()
    for n in range(3):
        save_file(dict(tensors[n::3]), path.with_stem(f"{path.stem}-0000{n + 1}-of-00003"))


def generate(folder, name="video"):
    latents = Path(f"{name}.safetensors")
    generator = Generator("skyreels-mini", checkpoint=folder, device="cpu")
    report = generator.generate(PROMPT, output=f"out/{name}.mp4", save_latents=latents, **QUICK)
    return latents.read_bytes(), report


def test_shards_and_repacks_give_the_same_video(mini_copy):
    expected, _ = generate(mini_copy, "whole")
    change_tensors(mini_copy / TRANSFORMER, {"model_type.SkyReels": torch.zeros(1)})
    table = load((mini_copy / TEXT).read_bytes())["shared.weight"]
    change_tensors(mini_copy / TEXT, {"shared.weight": None, "encoder.embed_tokens.weight": table})
    for path in (TRANSFORMER, TEXT, VAE):
        shard(mini_copy / path)
    (mini_copy / "transformer/._model.safetensors").write_bytes(b"left by macOS")
    change_json(mini_copy / "transformer/config.json", inject_sample_info=False)
    latents, report = generate(mini_copy)
    assert latents == expected
    assert any("Following the weights" in warning for warning in report["warnings"])


def missing_shard(folder):
    shard(folder / TRANSFORMER)
    next(folder.glob("transformer/*00002-of*")).unlink()


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


FAULTS = {
    "does not exist": shutil.rmtree,
    "neither config.json": lambda f: shutil.rmtree(f / "transformer"),
    "has no .safetensors": lambda f: (f / VAE).unlink(),
    "tokenizer.json is missing": lambda f: (f / "tokenizer/tokenizer.json").unlink(),
    "tokenizer.json is damaged": lambda f: truncate(f / "tokenizer/tokenizer.json"),
    "config.json is damaged": lambda f: truncate(f / "transformer/config.json"),
    "00002-of-00003.safetensors is missing": missing_shard,
    "pytorch_model.safetensors is damaged": lambda f: truncate(f / TRANSFORMER),
    "git lfs pull": lambda f: (f / TEXT).write_text("version https://git-lfs.github.com/spec/v1"),
    "both hold": lambda f: shutil.copy(f / VAE, f / "vae/copy.safetensors"),
    "lacks proj_out.bias": lambda f: change_tensors(f / TRANSFORMER, {"proj_out.bias": None}),
    "also has scale": lambda f: change_tensors(f / TRANSFORMER, {"scale": torch.ones(1)}),
    r"quant_conv.bias is \[3\]": lambda f: change_tensors(
        f / VAE, {"quant_conv.bias": torch.ones(3)}
    ),
    "lacks encoder.final": lambda f: change_tensors(
        f / TEXT, {"encoder.final_layer_norm.weight": None}
    ),
    "takes 36 channels": lambda f: change_tensors(
        f / TRANSFORMER, {"patch_embedding.weight": torch.ones(128, 36, 1, 2, 2)}
    ),
    "Take all parts from one": lambda f: change_tensors(
        f / TEXT, {"shared.weight": torch.ones(4, 64)}
    ),
    "stored as I8": lambda f: change_tensors(
        f / TRANSFORMER, {"proj_out.bias": torch.ones(64).char()}
    ),
    "of a Wan 2.1 VAE. patch_size": lambda f: change_json(f / "vae/config.json", patch_size=2),
    "holds a WanPipeline": lambda f: change_json(f / "model_index.json", _class_name="WanPipeline"),
    "is not the config of": lambda f: (f / "transformer/config.json").write_text("{}"),
    "7 heads": lambda f: change_json(f / "transformer/config.json", num_attention_heads=7),
    "of a Wan 2.1 VAE. latents_mean": lambda f: change_json(
        f / "vae/config.json", latents_mean=[0]
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_wrong_or_damaged_checkpoint(mini_copy, tmp_path, message):
    FAULTS[message](mini_copy)
    with pytest.raises(InputError, match=message):
        generate(mini_copy)
    assert files_under(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("path", "name", "size", "message"),
    [
        (TRANSFORMER, "proj_out.bias", 64, "latents became NaN or infinite in iteration 1"),
        (VAE, "decoder.conv_out.bias", 3, "VAE produced NaN"),
    ],
)
def test_non_finite_values_leave_no_video(mini_copy, tmp_path, path, name, size, message):
    change_tensors(mini_copy / path, {name: torch.full((size,), torch.nan)})
    with pytest.raises(RunError, match=message):
        generate(mini_copy)
    left = files_under(tmp_path / "out")
    assert bool(left) == (path == VAE)  # finished latents are kept
    assert all(name.startswith("video.mp4.unfinished/") for name in left)


def test_a_torch_file_must_be_whole_and_hold_only_tensors(tmp_path):
    path = tmp_path / "part.pth"
    torch.save({"weight": torch.ones(300)}, path)
    assert TensorFiles([path]).shapes == {"weight": (300,)}
    truncate(path)
    with pytest.raises(InputError, match="damaged or incomplete"):
        TensorFiles([path])
    torch.save({"weight": tmp_path}, path)
    with pytest.raises(InputError, match="plain tensors"):
        TensorFiles([path])


def test_the_dimensions_choose_the_presets(mini_copy, generator):
    report = Generator("skyreels", checkpoint=mini_copy).dry_run(PROMPT)
    assert report["settings"]["cache"] == generator.dry_run(PROMPT)["settings"]["cache"]
