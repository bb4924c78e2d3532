import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from flowgen.models.base import MODELS


class Goldens:
    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.model = cache(self._model)

    def json(self, name):
        return json.loads((self.folder / f"{name}.json").read_bytes())

    def tensors(self, name):
        return load_file(self.folder / f"{name}.safetensors", device=str(self.device))

    def spec(self, config="config.json"):
        return MODELS["magi"].with_weights(self.folder / "tiny" / config)

    def _model(self, config="config.json"):
        return self.spec(config).load(self.device, torch.float32)


@pytest.fixture(scope="session")
def magi(golden, device):
    return Goldens(golden / "magi", device)
