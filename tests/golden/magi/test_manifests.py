"""The full-size models through the real loader, on files that have the manifests' headers."""

import json
import shutil

import numpy as np
import pytest
import torch

from flowgen.io import tensor_files
from flowgen.models.base import MODELS
from flowgen.models.magi.checkpoint import weights_folder
from flowgen.models.magi.config import stored_name
from flowgen.models.magi.special_tokens import ARRAYS
from flowgen.optim.operations import unfused_state_dict

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16}


@pytest.mark.parametrize("name", ["magi", "magi-base", "magi-24b", "magi-24b-base"])
def test_loading_at_full_size(magi, tmp_path, monkeypatch, name):
    published = MODELS[name]
    size, _, kind = published.variant.partition("_")
    dit, vae, t5 = (magi.json(f"manifests/{part}") for part in (f"dit_{size}", "vae", "t5"))
    weights = f"magi/{published.variant}/{weights_folder(kind == 'distill')}"
    files = {
        f"{weights}/model.safetensors": dit["tensors"],
        "vae/diffusion_pytorch_model.safetensors": vae["tensors"],
        "vae/config.json": {"ddconfig": vae["ddconfig"]},
        "t5/t5-v1_1-xxl/pytorch_model.bin": t5["tensors"],
    }
    for path, content in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(json.dumps(content))
    shutil.copy(magi.spec().checkpoint.tokenizer, tmp_path / "t5/t5-v1_1-xxl")
    np.savez(
        tmp_path / "special_tokens", **{n: np.zeros((rows, 4096)) for n, rows in ARRAYS.items()}
    )

    def listing(path):
        stored = json.loads(path.read_bytes()).items()
        return tensor_files.Header({key: (tuple(s), dtype) for key, (s, dtype) in stored}, {})

    def read(files, key, dtype, device):
        return torch.empty(files.shapes[key], dtype=dtype, device=device)

    monkeypatch.setattr(tensor_files, "read_header", listing)
    monkeypatch.setattr(tensor_files.TensorFiles, "_list_pickle", staticmethod(listing))
    monkeypatch.setattr(tensor_files.TensorFiles, "read", read)

    spec = published.with_weights(tmp_path)
    assert (spec.config, spec.presets) == (published.config, name)
    assert spec.parameters == dit["parameter_count"]
    assert spec.config.rescale == dit["model_config"]["x_rescale_factor"]
    model = spec.load(torch.device("meta"), torch.bfloat16)
    for key, tensor in unfused_state_dict(model.transformer).items():
        shape, dtype = dit["tensors"][stored_name(key)]
        # The text attention's two norms are float32 here, and bfloat16 in the reference.
        wanted = torch.float32 if "layernorm_xattn" in stored_name(key) else DTYPES[dtype]
        assert (list(tensor.shape), tensor.dtype) == (shape, wanted)
    halves = (model.vae.encoder, model.vae.decoder)
    assert sum(p.numel() for half in halves for p in half.parameters()) == vae["parameter_count"]
    table = 32128 * 4096  # the manifest lists it twice
    count = sum(p.numel() for p in model.text_encoder.stack.parameters())
    assert count == t5["parameter_count"] - table
