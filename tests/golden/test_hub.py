"""Downloading, from a stand-in for the hub on the loopback interface."""

import hashlib
import json
import threading
from collections import Counter
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from flowgen import Generator, RunError
from flowgen.models.magi import special_tokens
from tests.support import PROMPT, files_under, flowgen, read_video

REPO, COMMIT = "Skywork/SkyReels-V2-DF-1.3B-540P", "1" * 40
UNNEEDED = {"assets/demo.mp4": b"video", "google/umt5-xxl/spiece.model": b"pieces"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.partition("/resolve/")[2].partition("/")[2]
        repo = self.server.repo
        if path.startswith(f"/api/models/{repo}/tree/"):
            entries = [
                {
                    "type": "file",
                    "path": n,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for n, data in files.items()
            ]
            body = json.dumps(entries).encode()
        elif path.startswith(f"/api/models/{repo}"):
            siblings = [{"rfilename": each} for each in files]
            body = json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode()
        elif name in files and name not in self.server.refused:
            body = files[name]
        else:
            self.send_error(403)
            return
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.server.asked.append((self.command, name))
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(original_layout, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    names = files_under(original_layout)
    server.files = {name: (original_layout / name).read_bytes() for name in names} | UNNEEDED
    server.repo, server.asked, server.refused = REPO, [], set()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


SMALL = ["--device=cpu", "--width=32", "--height=16", "--frames=17", "--steps=8"]


def test_generate_downloads_only_what_it_needs_and_only_once(hub):
    result = flowgen("generate", "--model=skyreels", "--policy=motioncache-fast", *SMALL, PROMPT)
    assert result.returncode == 0, result.stderr
    assert len(read_video(result.stdout.strip())) == 17
    fetched = {name for method, name in hub.asked if method == "GET" and name}
    assert fetched == hub.files.keys() - UNNEEDED.keys()

    hub.asked.clear()
    folder = Path(flowgen("download", "skyreels").stdout.strip())
    assert (set(files_under(folder)), hub.asked) == (fetched, [])


def test_an_interrupted_download_is_finished_by_the_next(hub):
    hub.refused = {"Wan2.1_VAE.pth"}
    result = flowgen("download", "skyreels")
    assert (result.returncode, result.stdout) == (1, "")
    hub.refused = set()
    assert Path(flowgen("download", "skyreels").stdout.strip(), "Wan2.1_VAE.pth").is_file()


def test_a_damaged_download_can_be_repaired_as_the_message_says(hub):
    folder = Path(flowgen("download", "skyreels").stdout.strip())
    blob = (folder / "Wan2.1_VAE.pth").resolve()
    blob.write_bytes(b"junk")
    assert f"Delete {blob} and download it again" in flowgen("download", "skyreels").stderr
    blob.unlink()
    assert flowgen("download", "skyreels").returncode == 0


def test_no_network(hub, tmp_path):
    hub.shutdown()
    hub.server_close()
    result = flowgen("generate", *SMALL, "--policy=none", PROMPT)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Could not download {REPO}")
    assert len(result.stderr.splitlines()) == 1
    assert files_under(tmp_path / "outputs") == []


@pytest.fixture
def magi_hub(hub, golden, monkeypatch):
    """MAGI's repository and its special tokens, for a run in this process."""
    tiny = golden / "magi" / "tiny"
    hub.repo = "sand-ai/MAGI-1"
    hub.files = {name: (tiny / name).read_bytes() for name in files_under(tiny)}
    hub.files["ckpt/t5/t5-v1_1-xxl/t5-v1_1-xxl/pytorch_model-00001-of-00002.bin"] = b"stray"
    address = f"http://127.0.0.1:{hub.server_port}"
    digest = hashlib.sha256(hub.files[special_tokens.NAME]).hexdigest()
    monkeypatch.setattr(special_tokens, "URL", f"{address}/code/resolve/main/{special_tokens.NAME}")
    monkeypatch.setattr(special_tokens, "SHA256", digest)
    local = partial(huggingface_hub.snapshot_download, endpoint=address)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", local)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    return hub


def make_magi():
    size = {"width": 32, "height": 32, "frames": 24, "steps": 4}
    return Generator("magi-base", device="cpu").generate(PROMPT, **size)


def test_magi_downloads_one_variant_and_its_special_tokens_once(magi_hub):
    assert len(read_video(make_magi()["video"]["path"])) == 24
    fetched = [name for method, name in magi_hub.asked if method == "GET" and name]
    assert Counter(name.rpartition("/")[0] for name in fetched) == {
        "ckpt/magi/4.5B_base/inference_weight": 2,
        "ckpt/t5/t5-v1_1-xxl": 3,
        "ckpt/vae": 2,
        "": 1,
    }
    magi_hub.asked.clear()
    make_magi()
    assert magi_hub.asked == []


def test_special_tokens_that_cannot_be_fetched_can_be_placed_by_hand(magi_hub):
    content = magi_hub.files[special_tokens.NAME]
    magi_hub.files[special_tokens.NAME] = b"a captive portal's page"
    with pytest.raises(RunError, match="wrong checksum") as failure:
        make_magi()
    place = Path(str(failure.value).partition("save it as ")[2].partition(" or in")[0])
    place.parent.mkdir(parents=True, exist_ok=True)
    place.write_bytes(content)
    assert make_magi()["video"]["frames"] == 24
