"""What clients expect of a server beside generation: names, defaults, tokens, echo and CORS."""

import json
import shutil
from dataclasses import replace

import aiohttp
import pytest

from draftwire import AsyncClient, Client, Message, Request, RequestError, Sampling
from draftwire.errors import StartupError
from draftwire.serving.secret import Secret
from draftwire.weights.repository import Repository
from tests.support.models import END, byte_tokenizer
from tests.support.processes import FREE_PORTS, Service
from tests.support.services import running_verifier, verifier_settings
from verifier_svc.api.defaults import suggested_sampling
from verifier_svc.settings import Access

BYTES = byte_tokenizer()
HI = [{"role": "user", "content": "Hi"}]
PAGE = "https://chat.example"


async def ask(ports, path, body=None, *, method=None, headers=None):
    url, method = f"http://{ports['--http-port']}{path}", method or ("POST" if body else "GET")
    async with aiohttp.request(method, url, json=body, headers=headers) as response:
        text = await response.text()
        response.body = json.loads(text) if response.content_type == "application/json" else text
    return response


def suggesting(zoo, folder, **config):
    shutil.copytree(zoo.target, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(config))
    return str(folder)


async def test_the_options_reach_a_verifier_from_its_command(zoo, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}<think>")
    options = ["--model", suggesting(zoo, tmp_path / "model", top_k=1), "--generation-config"]
    options += ["--served-model-name", "tiny", "--chat-template", template, "--split-reasoning"]
    options += ["--tool-format", "json", "--sanitize-control-tokens", "--allowed-origin", "*"]
    with Service(tmp_path / "log", "verifier", *options, *FREE_PORTS) as verifier:
        ports = verifier.ports()
        with Client(ports["--port"]) as client:
            assert client.model_info().name == "tiny"
            tokens = client.tokenize(request := Request([Message("user", "<end>")], max_tokens=9))
            assert (client.detokenize(tokens), END in tokens) == ("<end><think>", False)
            one, other = client.generate_all(replace(request, samples=2))
        assert (one.text, one.reasoning) == ("", other.reasoning)
        assert one.usage.reasoning_tokens == 9
        listing = await ask(ports, "/v1/models", headers={"Origin": PAGE})
        assert [each["id"] for each in listing.body["data"]] == ["tiny"]
        assert listing.headers["Access-Control-Allow-Origin"] == PAGE
        for model, status in (("tiny", 200), (options[1], 404)):
            body = {"model": model, "messages": HI, "max_tokens": 1}
            assert (await ask(ports, "/v1/chat/completions", body)).status == status
        metrics = (await ask(ports, "/metrics")).body
        assert 'model_name="tiny"' in metrics
        assert options[1] not in metrics


@pytest.mark.parametrize("is_on", [False, True])
async def test_a_models_suggestions_fill_only_what_is_unset_and_only_if_asked(zoo, tmp_path, is_on):
    suggested = {"temperature": 3.0, "top_k": 4, "repetition_penalty": 1.5}
    usual = {"temperature": 1.0, "top_k": 0, "repetition_penalty": 1.0}
    name = suggesting(zoo, tmp_path, do_sample=True, **suggested)
    async with (
        running_verifier(name, generation_config=is_on) as ports,
        AsyncClient(ports["--port"]) as client,
    ):

        async def text(**given):
            answer = await client.generate(
                Request("a", max_tokens=30, sampling=Sampling(seed=1, **given))
            )
            body = {"prompt": "a", "max_tokens": 30, "seed": 1} | given
            assert (await ask(ports, "/v1/completions", body)).body["choices"][0][
                "text"
            ] == answer.text
            return answer.text

        defaults = suggested if is_on else usual
        assert await text(**suggested) != await text(**usual)
        assert await text() == await text(**defaults)
        assert await text(temperature=1.0) == await text(**defaults | {"temperature": 1.0})


def test_suggestions_are_read_as_transformers_means_them_or_refused(zoo, tmp_path):
    def read(**config):
        return suggested_sampling(Repository(suggesting(zoo, tmp_path, **config)))

    assert read(do_sample=False, temperature=0.6).greedy
    assert read(top_k=-1, top_p=None, max_new_tokens=5) == Sampling()
    for config in ({"top_p": 2}, {"top_k": 1.5}, {"temperature": "hot"}):
        with pytest.raises(StartupError, match="generation_config") as failure:
            read(**config)
        assert next(iter(config)) in str(failure.value)


async def test_both_apis_tokenize_and_detokenize(zoo):
    text = "é🙂<end>" * 500  # beyond the context
    tokens, chat = BYTES.encode(text), BYTES.encode("[user]Hi[assistant]")
    async with running_verifier(zoo.target) as ports, AsyncClient(ports["--port"]) as client:
        assert await client.tokenize(text) == tuple(tokens)
        assert await client.tokenize("") == ()
        assert await client.tokenize(Request([Message(**HI[0])])) == tuple(chat)
        assert await client.detokenize(tokens) == text
        reply = await ask(ports, "/tokenize", {"prompt": text, "add_special_tokens": False})
        assert reply.body == {"tokens": tokens, "count": len(tokens), "max_model_len": 2048}
        assert (await ask(ports, "/tokenize", {"messages": HI})).body["tokens"] == chat
        assert (await ask(ports, "/detokenize", {"tokens": tokens})).body == {"prompt": text}
        assert (await ask(ports, "/tokenizer_info")).body["chat_template"] == BYTES.chat_template
        for call, given, cause in (
            (client.detokenize, [259], "outside the vocabulary"),
            (client.detokenize, [2**40], "cannot be sent"),
            (client.detokenize, [1] * 140_000, "at most 131072 tokens"),
            (client.tokenize, "a" * 3_000_000, "at most 131072 tokens"),
        ):
            with pytest.raises(RequestError, match=cause):
                await call(given)
        for path, body in (
            ("/tokenize", {"prompt": "a", "messages": HI}),
            ("/tokenize", {"model": None}),
            ("/detokenize", {"tokens": [-1]}),
        ):
            assert (await ask(ports, path, body)).status == 400


@pytest.mark.parametrize("max_tokens", [0, 5])
async def test_echo_gives_the_prompt_and_its_logprobs_whole_and_streamed(zoo, max_tokens):
    text = "aé<end>b"
    body = {"prompt": [text, "c"], "echo": True, "logprobs": 1, "n": 2, "temperature": 0}
    body["max_tokens"] = max_tokens
    async with running_verifier(zoo.target) as ports, AsyncClient(ports["--port"]) as client:
        options = {"sampling": Sampling(temperature=0), "logprobs": 1, "prompt_logprobs": 1}
        answer = await client.generate(Request(text, max_tokens=5, **options))
        rest = Request(text, max_tokens=5, resume=[answer.token_ids[:2]], **options)
        assert (await client.generate(rest)).prompt_logprobs == ()
        whole = (await ask(ports, "/v1/completions", body)).body
        events = (await ask(ports, "/v1/completions", body | {"stream": True})).body
        by_ids = await ask(ports, "/v1/completions", body | {"prompt": BYTES.encode(text)})
        bare = await ask(ports, "/v1/completions", body | {"logprobs": None})

    assert [each.token_id for each in answer.prompt_logprobs] == BYTES.encode(text)
    scores = [each.logprob for each in (*answer.prompt_logprobs, *answer.logprobs[:max_tokens])]
    for choice in (*whole["choices"][:2], *by_ids.body["choices"]):
        logprobs = choice["logprobs"]
        assert choice["text"] == text + answer.text * bool(max_tokens)
        assert logprobs["token_logprobs"] == [None, *scores[1:]]
        assert logprobs["top_logprobs"][0] is None
        assert logprobs["text_offset"][:6] == [0, 1, 1, 2, 7, 8][: len(scores)]
        assert choice["finish_reason"] == "length"
    assert whole["usage"]["completion_tokens"] == 4 * max_tokens
    assert [e["text"] for e in bare.body["choices"]] == [e["text"] for e in whole["choices"]]
    parts = [json.loads(each[6:])["choices"][0] for each in events.split("\n\n")[:-2]]
    for choice in whole["choices"]:
        own = [each for each in parts if each["index"] == choice["index"]]
        assert "".join(each["text"] for each in own) == choice["text"]
        for name, column in choice["logprobs"].items():
            assert [item for each in own for item in each["logprobs"][name]] == column


@pytest.mark.parametrize("origins", [None, ["HTTPS://chat.example/"]])
async def test_only_pages_that_the_operator_names_may_call(zoo, origins):
    access, key = Access(api_key=Secret("the key", "k")), {"Authorization": "Bearer k"}
    path, body = "/v1/completions", {"prompt": "a", "max_tokens": 1, "stream": True}
    async with running_verifier(zoo.target, allowed_origin=origins, access=access) as ports:
        for origin in (PAGE, f"{PAGE}.other"):
            page, is_named = {"Origin": origin}, bool(origins) and origin == PAGE
            asking = page | {"Access-Control-Request-Headers": "authorization"}
            replies = [
                await ask(ports, path, method="OPTIONS", headers=asking),
                await ask(ports, path, body, headers=page | key),
                await ask(ports, path, body, headers=page),
            ]
            assert [each.status for each in replies] == [204 if is_named else 401, 200, 401]
            allowed = {each.headers.get("Access-Control-Allow-Origin") for each in replies}
            assert allowed == {origin if is_named else None}
            headers = replies[0].headers.get("Access-Control-Allow-Headers")
            assert headers == ("authorization" if is_named else None)
        for closed in ("/tokenize", "/detokenize", "/tokenizer_info"):
            assert (await ask(ports, closed)).status == 401


@pytest.mark.parametrize("origin", ["chat.example", f"{PAGE}/path", "https://*.example", ""])
def test_an_origin_that_no_browser_would_send_is_refused(origin):
    with pytest.raises(StartupError, match="--allowed-origin"):
        verifier_settings("", allowed_origin=[origin])


async def test_errors_have_the_codes_and_words_that_frameworks_look_for(zoo):
    body, key = {"prompt": "a" * 3000}, {"Authorization": "Bearer k"}
    async with running_verifier(zoo.target, access=Access(api_key=Secret("key", "k"))) as ports:
        long = (await ask(ports, "/v1/completions", body, headers=key)).body["error"]
        stranger = (await ask(ports, "/v1/completions", body)).body["error"]
    assert (long["code"], stranger["code"]) == ("context_length_exceeded", "invalid_api_key")
    assert "prompt is too long" in long["message"]
    assert "Incorrect API key provided" in stranger["message"]
