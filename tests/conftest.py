import gc
import os
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from huggingface_hub import constants

from flowgen import Generator
from flowgen.models.base import MODELS
from tests import cuda_sim
from tests.support import MINI, ROOT


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the goldens and engine tests run")
    parser.addoption("--simulate-cuda", action="store_true", help="run those on tests/cuda_sim")
    parser.addoption("--shared", default=ROOT.parent / "shared", help="the folder with golden/")


def pytest_configure(config):
    if config.getoption("--simulate-cuda"):
        config.option.device = "cuda"
        cuda_sim.install()


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk through all that torch and diffusers have imported


def pytest_terminal_summary(terminalreporter, config):
    if not (folder := Path(config.getoption("--shared"))).is_dir():
        terminalreporter.write_line(f"Tests against the reference data were skipped: no {folder}")


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def golden(request):
    # Not relative: tests run in folders of their own.
    folder = request.config.invocation_params.dir / request.config.getoption("--shared") / "golden"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{folder} is missing")
    return folder


@pytest.fixture(scope="session")
def mini_spec():
    return MODELS["skyreels-mini"].with_weights(MINI)


@pytest.fixture(scope="session")
def generator():
    return Generator("skyreels-mini", device="cpu")


@pytest.fixture
def mini_copy(tmp_path):
    """A checkpoint that a test may damage."""
    return shutil.copytree(MINI, tmp_path / "copy")


@pytest.fixture
def ample_memory(monkeypatch):
    """For a test that plans a full-size model, and never loads it."""
    real = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: real._replace(available=64 * 10**9))


@pytest.fixture(scope="session", autouse=True)
def _no_assets_at_home(tmp_path_factory):
    """For fixtures that outlive a test, and for commands, which then share their embeddings."""
    constants.HF_ASSETS_CACHE = os.environ["HF_ASSETS_CACHE"] = str(tmp_path_factory.mktemp("kept"))


@pytest.fixture(autouse=True)
def _no_fault_on_the_simulated_device():
    yield
    assert [finding for finding in cuda_sim.take_findings() if finding.kind == "fault"] == []


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder and hub cache, and no network."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub" / "hub"))
    assets = str(tmp_path_factory.mktemp("assets"))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", assets)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
