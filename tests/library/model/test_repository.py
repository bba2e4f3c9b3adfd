"""Files from a hub that serves only a model's description and its files, as a mirror may."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from draftwire.errors import StartupError
from draftwire.weights import repository
from draftwire.weights.repository import Repository

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40
SMALL = {"config.json", "generation_config.json", "chat_template.jinja", "tokenizer_config.json"}
FILES = {*SMALL, "trainer_state.json", "model.safetensors", "pytorch_model.bin"}


class Mirror(BaseHTTPRequestHandler):
    """A file's text is its name and its commit."""

    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        revision, _, file = path.removeprefix(f"/{NAME}/resolve/").partition("/")
        commit = hub.main if revision == "main" else revision
        if hub.down:
            return self.send_error(503)
        if path == f"/api/models/{NAME}":
            siblings = [{"rfilename": each} for each in hub.files]
            body = json.dumps({"id": NAME, "sha": hub.main, "siblings": siblings}).encode()
        elif file in hub.files:
            body = f"{file} {commit}".encode()
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
        return None

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.main, server.files, server.down = OLD, FILES, False
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(repository, "model_info", api.model_info)
        monkeypatch.setattr(repository, "hf_hub_download", api.hf_hub_download)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def weights(model, **options):
    return [file.read_text() for file in model.weight_files(print, **options)]


def test_weights_come_late_and_from_the_commit_of_the_config(hub):
    model = Repository(NAME)
    assert {file.name for file in model.folder.iterdir()} == SMALL
    hub.main = NEW
    assert weights(model, pickles=True) == [f"model.safetensors {OLD}"]
    assert weights(Repository(NAME)) == [f"model.safetensors {NEW}"]


def test_a_pickle_is_taken_only_if_allowed(hub):
    hub.files = ("config.json", "pytorch_model.bin")
    assert weights(Repository(NAME), pickles=True) == [f"pytorch_model.bin {OLD}"]
    with pytest.raises(StartupError, match="no safetensors weights"):
        weights(Repository(NAME))


def test_a_model_without_a_config_is_refused(hub):
    hub.files = ("model.safetensors",)
    with pytest.raises(StartupError, match=r"it has no config\.json"):
        Repository(NAME)


def test_with_the_hub_down_the_cache_serves_and_what_it_lacks_is_named(hub):
    Repository(NAME)
    hub.down = True
    with pytest.raises(StartupError, match=r"did not give model\.safetensors .*503"):
        weights(Repository(NAME))
    hub.down = False
    fetched = weights(Repository(NAME))
    hub.down = True
    assert weights(Repository(NAME)) == fetched
