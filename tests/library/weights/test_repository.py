"""Files from a hub that serves only a model's description and its files, as a mirror may."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from draftwire.errors import StartupError
from draftwire.weights import repository
from draftwire.weights.repository import Repository
from tests.formats.files import FILES as WRITTEN

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40
SMALL = {"config.json", "generation_config.json", "chat_template.jinja", "tokenizer_config.json"}
FILES = {*SMALL, "trainer_state.json", "model.safetensors", "pytorch_model.bin"}


class Mirror(BaseHTTPRequestHandler):
    """A file's text is its name and its commit, unless `texts` has another."""

    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        if is_listing := path.startswith(f"/api/models/{NAME}"):
            revision, file = path.partition("/revision/")[2] or "main", None
        else:
            revision, _, file = path.removeprefix(f"/{NAME}/resolve/").partition("/")
        commit = hub.main if revision == "main" else revision
        if hub.silent:
            return self.rfile.read()  # until the client gives up
        if hub.down:
            return self.send_error(503)
        if refusals := hub.refusals.get(file):
            return self.refuse(refusals.pop(), {"Retry-After": 7})
        if NAME not in path:
            return self.refuse(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in (OLD, NEW):
            return self.refuse(404, {"X-Error-Code": "RevisionNotFound"})
        if file in hub.gated:
            return self.refuse(hub.gated[file], {"X-Error-Code": "GatedRepo"})
        if is_listing:
            siblings = [{"rfilename": each} for each in hub.files]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
        elif file in hub.files:
            body = hub.binaries.get(file) or hub.texts.get(file, f"{file} {commit}").encode()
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

    def refuse(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.main, server.files, server.down = OLD, FILES, False
        server.silent, server.texts, server.binaries, server.waits = False, {}, {}, []
        server.gated, server.refusals = {}, {}  # statuses by file, where None is the list of files
        monkeypatch.setattr(time, "sleep", server.waits.append)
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


@pytest.mark.parametrize("small", [(), ("config.json",)])
def test_only_the_gguf_files_of_a_tag_are_fetched_and_then_serve_from_the_cache(hub, small):
    hub.binaries = {f"Q4_0/{each.name}": each.read_bytes() for each in WRITTEN.glob("*-Q4_0-*")}
    hub.files, progress = (*small, *hub.binaries, "experts-Q8_0.gguf"), []
    with pytest.raises(StartupError, match=r"2 GGUF models.* Q4_0/experts-Q4_0, experts-Q8_0"):
        Repository(NAME)
    model = Repository(f"{NAME}:Q4_0", progress=progress.append)
    assert model.config_json()["model_type"] == "qwen3_moe"
    assert {str(e.relative_to(model.folder)) for e in model.folder.rglob("*.gguf")} == {
        *hub.binaries
    }
    assert progress[0].startswith(f"downloading {len(hub.binaries)} files, ")
    hub.down = True
    assert Repository(f"{NAME}:Q4_0").config_json() == model.config_json()
    with pytest.raises(StartupError, match="the hub did not give Q8_0"):
        Repository(f"{NAME}:Q8_0")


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


@pytest.mark.parametrize("state", ["down", "silent"])
def test_a_cached_model_does_not_wait_for_the_hub(hub, monkeypatch, state):
    fetched = weights(Repository(NAME))
    setattr(hub, state, True)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    assert weights(Repository(NAME), pickles=True) == fetched
    assert not hub.waits


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("file", [None, "config.json", "model.safetensors"])
def test_a_first_start_waits_for_a_busy_hub_as_long_as_it_asks(hub, file, status):
    hub.refusals[file] = [status] * 2
    model = Repository(NAME)
    assert {each.name for each in model.folder.iterdir()} == SMALL
    assert weights(model) == [f"model.safetensors {OLD}"]
    assert sum(hub.waits) >= 7


def test_a_busy_hub_is_asked_again_for_what_a_broken_off_start_left_out(hub):
    shards = {"a": "1.safetensors", "b": "2.safetensors"}
    hub.texts = {repository.INDEX: json.dumps({"weight_map": shards})}
    hub.files = {*SMALL, *hub.texts, *shards.values()}
    weights(Repository(NAME), wanted="a".__eq__)
    hub.refusals[None], hub.main = [503] * 2, NEW
    assert weights(Repository(NAME)) == [f"{file} {OLD}" for file in shards.values()]


def test_a_hub_that_stays_down_is_given_up(hub):
    hub.down = True
    with pytest.raises(StartupError, match=r"no such folder, and the hub did not give it .*503"):
        Repository(NAME)
    assert 0 < sum(hub.waits) < 60


@pytest.mark.parametrize("status", [401, 403], ids=["no-token", "licence-not-accepted"])
@pytest.mark.parametrize("files", [FILES, ["model.safetensors"]], ids=["all", "weights"])
def test_a_gated_model_names_its_licence_and_the_token(hub, files, status):
    hub.gated = dict.fromkeys(files, status)
    with pytest.raises(StartupError, match=f"gated: accept its licence at .*/{NAME}, .*HF_TOKEN"):
        weights(Repository(NAME))


def test_a_gated_model_that_is_cached_needs_no_token(hub):
    fetched = weights(Repository(NAME))
    hub.gated = dict.fromkeys(FILES, 401)
    assert weights(Repository(NAME)) == fetched


@pytest.mark.parametrize("name", ["no/such", "./not/a/name"])
def test_a_mistyped_name_is_refused_at_once(hub, name):
    with pytest.raises(StartupError, match=f"{name}: no such folder, and no such model"):
        Repository(name)
    assert not hub.waits


def test_a_mistyped_revision_is_named(hub):
    assert weights(Repository(NAME, NEW)) == [f"model.safetensors {NEW}"]
    with pytest.raises(StartupError, match=r"it has no revision mian$"):
        Repository(NAME, "mian")
    assert not hub.waits
    hub.down = True
    with pytest.raises(StartupError, match="did not give its revision mian"):
        Repository(NAME, "mian")


@pytest.mark.parametrize("place", ["hub", "folder"])
@pytest.mark.parametrize("more", [[], ["config.json"]], ids=["alone", "with-a-config"])
def test_an_adapter_is_told_from_a_model(hub, tmp_path, place, more):
    hub.texts = {"adapter_config.json": '{"base_model_name_or_path": "its/base"}'}
    hub.files = ["adapter_config.json", "adapter_model.safetensors", *more]
    for file in hub.files:
        (tmp_path / file).write_text(hub.texts.get(file, "{}"))
    with pytest.raises(StartupError, match=r"LoRA .* merge it into its/base with .*merge_and_unl"):
        Repository(NAME if place == "hub" else str(tmp_path))


def test_a_merged_model_may_keep_its_adapters_config(hub):
    hub.files = {*FILES, "adapter_config.json"}
    assert weights(Repository(NAME)) == [f"model.safetensors {OLD}"]
