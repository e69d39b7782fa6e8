"""Downloading a backbone with Hugging Face's own client, from a small hub on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import scan_cache_dir

from dopafed_common.inputs.backbones.files import find_backbone

NAME, COMMIT, WEIGHTS = "lab/model", "c" * 40, "model.safetensors"
# The client reads its settings when it is imported, so each download has a process of its own.
PROGRAM = """
import sys
from dopafed_common.inputs.backbones.files import UserError, find_backbone
try:
    pin = find_backbone(sys.argv[1]).pin
    print(pin.revision, pin.sha256)
except UserError as error:
    print(error)
"""
MEGABYTE, ENDLESS_MEGABYTES = bytes(10**6), 300


@contextmanager
def serving(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                answer(self)

        do_HEAD = do_GET

        def reply(self, status, headers):
            self.send_response(status)
            for name, value in headers.items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Hub:
    """One repository. As on Hugging Face, a download is redirected to a storage server."""

    def __init__(self, folder, home):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.sizes = {name: len(content) for name, content in self.files.items()}
        self.home, self.commit, self.token, self.endless = home, COMMIT, None, None
        self.downloads, self.tokens_at_storage, self.megabytes_sent = [], set(), 0

    def resolve(self, request):
        file = request.path.rpartition("/")[2]
        if not request.path.startswith(f"/{NAME}/resolve/"):
            request.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            request.reply(403 if request.headers["Authorization"] else 401, {"X-Error-Code": "GatedRepo"})
        else:
            headers = {"X-Repo-Commit": self.commit, "ETag": hashlib.sha256(self.files[file]).hexdigest()}
            request.reply(302, headers | {"X-Linked-Size": self.sizes[file], "Location": f"{self.storage}/{file}"})

    def store(self, request):
        file = request.path.lstrip("/")
        self.tokens_at_storage.add(request.headers["Authorization"])
        request.reply(200, {})
        if request.command == "HEAD":
            return
        self.downloads.append(file)
        request.wfile.write(self.files[file])
        while file == self.endless and self.megabytes_sent < ENDLESS_MEGABYTES:
            request.wfile.write(MEGABYTE)
            self.megabytes_sent += 1

    def find(self, name=NAME, **settings):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": self.url, "HF_HOME": str(self.home), "no_proxy": "127.0.0.1", **settings}
        return subprocess.check_output([sys.executable, "-c", PROGRAM, name], env=environment, text=True)

    def kept(self):
        return {path.name for path in self.home.glob("hub/models--*/snapshots/*/*")}


@pytest.fixture
def hub(tiny_backbone, tmp_path):
    hub = Hub(tiny_backbone, tmp_path / "huggingface")
    with serving(hub.resolve) as hub.url, serving(hub.store) as hub.storage:
        yield hub


def test_a_backbone_is_downloaded_once_into_the_clients_cache(hub, tiny_backbone):
    snapshot = hub.home / "hub" / "models--lab--model" / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (snapshot / f".{WEIGHTS}.killed.unfinished").write_bytes(MEGABYTE)
    expected = f"{COMMIT} {find_backbone(str(tiny_backbone)).pin.sha256}\n"
    assert hub.find() == expected
    assert hub.find(HF_HUB_OFFLINE="1") == expected
    assert sorted(hub.downloads) == sorted(hub.files) == sorted(hub.kept())
    cache = scan_cache_dir(hub.home / "hub")
    assert not cache.warnings
    assert [(repository.repo_id, list(repository.refs)) for repository in cache.repos] == [(NAME, ["main"])]


@pytest.mark.parametrize(("file", "limit"), [(WEIGHTS, "8,000 MB"), ("config.json", "8 MB")])
def test_a_file_that_is_announced_as_too_large_is_never_asked_for(hub, file, limit):
    hub.sizes[file] = 40 * 10**9
    assert f"40,000,000,000 bytes, is larger than the {limit}" in hub.find()
    assert file not in hub.downloads


@pytest.mark.parametrize(("file", "size", "limit"), [(WEIGHTS, 10**6, 10**6), ("config.json", None, 8 * 10**6)])
def test_a_download_stops_at_its_announced_size_or_else_at_the_limit(hub, file, size, limit):
    hub.endless, hub.sizes[file] = file, size
    assert f"more than the {limit:,} bytes" in hub.find()
    assert hub.megabytes_sent < ENDLESS_MEGABYTES
    assert not any(name.lstrip(".").startswith(file) for name in hub.kept())


def test_a_download_that_ends_early_is_not_kept(hub):
    hub.files[WEIGHTS] = hub.files[WEIGHTS][:-1]
    assert "could not be fetched" in hub.find()
    assert hub.kept() == {"config.json", "preprocessor_config.json"}


def test_a_commit_that_is_no_hash_is_refused(hub):
    hub.commit = "../../elsewhere"
    assert "could not be fetched" in hub.find()
    assert not hub.downloads


def test_a_gated_model_asks_for_a_token_and_opens_with_one(hub):
    hub.token = "hf_right"
    without, wrong = hub.find(), hub.find(HF_TOKEN="hf_wrong")
    for said in (without, wrong):
        assert "is gated" in said
        assert "HF_TOKEN" in said
        assert "Check the name" not in said
    assert "has no token" in without
    assert "does not give access" in wrong
    assert "hf_wrong" not in wrong
    assert hub.find(HF_TOKEN=hub.token).startswith(COMMIT)
    assert hub.tokens_at_storage == {None}


def test_an_unknown_name_may_be_a_private_model(hub):
    assert "Check the name. If the model is private" in hub.find("lab/other")
