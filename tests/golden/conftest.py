import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from flowgen.models.base import MODELS


@pytest.fixture(scope="session")
def skyreels(golden):
    return golden / "skyreels"


@pytest.fixture(scope="session")
def manifests(skyreels):
    return {path.stem: json.loads(path.read_bytes()) for path in skyreels.glob("manifests/*.json")}


@pytest.fixture(scope="session")
def original_layout(skyreels, manifests, tmp_path_factory):
    """The tiny checkpoint as the hub's original repositories have it."""
    folder, source = tmp_path_factory.mktemp("original"), skyreels / "tiny-diffusers"
    (folder / "google/umt5-xxl").mkdir(parents=True)
    shutil.copyfile(source / "tokenizer/tokenizer.json", folder / "google/umt5-xxl/tokenizer.json")
    for path in (skyreels / "tiny-original").iterdir():
        shutil.copyfile(path, folder / path.name)
    for manifest, part, name in [
        ("vae", "vae", "Wan2.1_VAE.pth"),
        ("text-encoder", "text_encoder", "models_t5_umt5-xxl-enc-bf16.pth"),
    ]:
        back = {new: old for old, new in manifests[manifest]["original_to_diffusers"].items()}
        tensors = load_file(next(source.glob(f"{part}/*.safetensors")))
        torch.save({back[key]: tensor for key, tensor in tensors.items()}, folder / name)
    return folder


@pytest.fixture(scope="session")
def tiny_spec(skyreels):
    return MODELS["skyreels"].with_weights(skyreels / "tiny-diffusers")


@pytest.fixture(scope="session")
def tiny(tiny_spec, device):
    return tiny_spec.load(device, torch.float32)
