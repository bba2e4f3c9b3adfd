"""TLS, secrets, and who may be a drafter."""

import asyncio
import json
import re
import shutil
import ssl
import subprocess
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from types import SimpleNamespace

import aiohttp
import grpc
import openai
import pytest
import trustme

from drafter_svc.settings import DrafterPorts
from draftwire import AsyncClient, Client, RequestError, Tls
from draftwire.errors import StartupError
from draftwire.models.runner import ModelRunner
from draftwire.serving.secret import Secret
from draftwire.settings import ModelSettings
from draftwire_cli.access import AccessOptions, ApiKeyOptions, DraftTokenOptions
from tests.support.lockstep import greedy
from tests.support.models import stock_greedy
from tests.support.processes import FREE_PORTS, SMALL_TREES, Service
from tests.support.services import (
    drafter_settings,
    draftwire,
    eventually,
    running_drafter_with,
    running_verifier,
)
from tests.support.telemetry import scrape
from verifier_svc.settings import Access

PROMPT = (9, 8, 7)
KEY, TOKEN = Secret("the API key", "key-swordfish"), Secret("the draft token", "token-swordfish")


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """For each role, a certificate and the authority that signed it."""
    folder, roles = tmp_path_factory.mktemp("pki"), {}
    for role in ("verifier", "client", "drafter"):
        authority = trustme.CA()
        own = authority.issue_cert("127.0.0.1")
        pems = {
            "ca": authority.cert_pem,
            "cert": own.cert_chain_pems[0],
            "key": own.private_key_pem,
        }
        for name, pem in pems.items():  # as an editor on Windows saves them
            text = pem.bytes().decode().replace("\n", "\r\n")
            (folder / f"{role}.{name}").write_bytes(text.encode("utf-8-sig"))
        roles[role] = Tls(**{name: folder / f"{role}.{name}" for name in pems})
    return SimpleNamespace(**roles)


async def status_of(url, context=True, **options):
    async with aiohttp.ClientSession() as http, http.get(url, ssl=context, **options) as response:
        return response.status


def client_context(tls):
    context = ssl.create_default_context(cafile=tls.ca)
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context


async def test_only_the_api_key_admits_a_client(zoo, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    async with running_verifier(zoo.target, access=Access(api_key=KEY, draft_token=TOKEN)) as ports:
        url, wrong = f"http://{ports['--http-port']}", [None, TOKEN.text, KEY.text[:-1]]
        for key in wrong:
            async with AsyncClient(ports["--port"], api_key=key) as client:
                for call in (client.generate(greedy(PROMPT, 1)), client.model_info()):
                    with pytest.raises(
                        RequestError, match="API key is missing or wrong"
                    ) as failure:
                        await call
                    assert failure.value.code == grpc.StatusCode.UNAUTHENTICATED
        for path in ("/v1/models", "/v1/completions", "/other", "/health/../v1/models"):
            for header in ("", KEY.text, f"Basic {KEY.text}", "Bearer é"):
                assert await status_of(url + path, headers={"Authorization": header}) == 401
        assert await status_of(f"{url}/health") == 200
        total = await scrape(ports["--http-port"])
        assert total("draftwire_requests_total", code="UNAUTHENTICATED") == 6 + 16

        async with AsyncClient(ports["--port"], api_key=KEY.text) as client:
            assert (await client.model_info()).name == zoo.target
            assert await client.generate(greedy(PROMPT, 1))
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY.text) as client:
            assert await client.completions.create(model=zoo.target, prompt="a")
            with pytest.raises(openai.AuthenticationError, match="API key") as refusal:
                await client.with_options(api_key="other").models.list()
            assert refusal.value.code == "invalid_api_key"


async def test_only_the_token_admits_a_drafter(zoo, caplog):
    async with running_verifier(zoo.target, access=Access(api_key=KEY, draft_token=TOKEN)) as ports:
        settings = drafter_settings(zoo.draft, ports["--draft-port"])
        for token in (None, KEY):
            stranger = running_drafter_with(replace(settings, token=token))
            with pytest.raises(StartupError, match="draft token is missing or wrong"):
                await AsyncExitStack().enter_async_context(stranger)
        # A refusal that crosses the hello can reach a drafter as a break, and it then asks again.
        assert len(set(re.findall(r"refused drafter (\S+)", caplog.text))) == 2
        async with (
            running_drafter_with(replace(settings, token=TOKEN)),
            AsyncClient(ports["--port"], api_key=KEY.text) as client,
        ):
            assert (await client.generate(greedy(PROMPT, 100))).usage.drafted_steps


@pytest.mark.parametrize("mutual", [False, True])
async def test_tls_covers_the_client_ports(zoo, pki, mutual):
    own, trusting = replace(pki.verifier, ca=pki.client.ca if mutual else None), pki.verifier.ca
    async with running_verifier(zoo.target, access=Access(tls=own)) as ports:
        for tls, admitted in [
            (replace(pki.client, ca=trusting), True),
            (replace(pki.drafter, ca=trusting), not mutual),
            (Tls(ca=trusting), not mutual),
            (pki.client, False),  # it does not trust the verifier
            (None, False),
        ]:
            url = f"http{'s' * bool(tls)}://{ports['--http-port']}/v1/models"
            async with AsyncClient(ports["--port"], tls=tls) as client:
                calls = client.model_info(), status_of(url, client_context(tls) if tls else True)
                results = await asyncio.gather(*calls, return_exceptions=True)
            failed = [isinstance(each, RequestError | aiohttp.ClientError) for each in results]
            assert failed == [not admitted] * 2, results


async def test_a_clients_certificate_does_not_make_a_drafter(zoo, pki, caplog):
    caplog.set_level("INFO")
    tls = {name: replace(pki.verifier, ca=getattr(pki, name).ca) for name in ("client", "drafter")}
    access = Access(tls=tls["client"], draft_tls=tls["drafter"])
    async with running_verifier(zoo.target, access=access) as ports:
        settings = drafter_settings(zoo.draft, ports["--draft-port"])
        posing = replace(settings, verifier_tls=replace(pki.client, ca=pki.verifier.ca))
        async with running_drafter_with(posing, until_ready=False):
            await eventually(lambda: "no stream to the verifier" in caplog.text)
        assert "attached" not in caplog.text

        dialling, own = replace(pki.drafter, ca=pki.verifier.ca), replace(pki.drafter, ca=None)
        real = replace(settings, verifier_tls=dialling, tls=own, ports=DrafterPorts(http_port=0))
        async with running_drafter_with(real) as drafter:
            context = client_context(Tls(ca=pki.drafter.ca))
            assert await status_of(f"https://{drafter['--http-port']}/health", context) == 200
            context.set_alpn_protocols(["h2"])
            _, writer = await asyncio.open_connection(*drafter["--port"].split(":"), ssl=context)
            writer.close()


@pytest.mark.parametrize(
    ("access", "opens"),
    [
        (Access(), False),
        (Access(api_key=KEY, tls=Tls(ca="c"), draft_tls=Tls(cert="c")), False),
        (Access(draft_token=TOKEN), True),
        (Access(draft_tls=Tls(ca="c")), True),
        (Access(trust_network=True), True),
    ],
    ids=["nothing", "only-for-clients", "token", "mutual-tls", "trusted"],
)
@pytest.mark.parametrize("where", [{"host": "0.0.0.0"}, {"draft_host": "::"}], ids=str)
async def test_the_draft_port_stays_on_loopback_unless_guarded(
    zoo, monkeypatch, access, opens, where
):
    class Binding(Exception):
        pass

    def stop(*_, **__):
        raise Binding  # so that the test opens nothing to the network

    monkeypatch.setattr("draftwire.serving.listener.Listener.listening", stop)
    with pytest.raises(Binding if opens else StartupError) as failure:
        await AsyncExitStack().enter_async_context(
            running_verifier(zoo.target, access=access, **where)
        )
    assert opens or "--trust-network" in str(failure.value)


def test_serve_with_all_of_it_drafts_and_logs_no_secret(zoo, pki, tmp_path):
    for secret, name in ((KEY, "key"), (TOKEN, "token")):
        (tmp_path / name).write_bytes(f"{secret.text}\r\n".encode("utf-8-sig"))
    key = ("--api-key-file", tmp_path / "key")
    with Service(
        tmp_path / "log",
        *("serve", "--model", zoo.target, "--draft-model", zoo.draft, *SMALL_TREES, *FREE_PORTS),
        *("--tls-cert", pki.verifier.cert, "--tls-key", pki.verifier.key, *key),
        *("--client-ca", pki.verifier.ca, "--drafter-ca", pki.drafter.ca),
        *("--draft-token-file", tmp_path / "token"),
    ) as service:
        address, tls = service.logged(r"ready on (\S+) ")[1], pki.verifier
        with Client(address, api_key=KEY.text, tls=tls) as client:
            answer = client.generate(greedy(PROMPT, 40))
        dialling = ("--tls-ca", tls.ca, "--tls-cert", tls.cert, "--tls-key", tls.key)
        asking = ("generate", "hi", "--address", address, "--max-tokens", 80, "--json", *dialling)
        assert json.loads(draftwire(*asking, *key).stdout)["usage"]["drafted_steps"]
        refused = draftwire(*asking, "--api-key", "wrong-swordfish")

        own = {"DRAFTWIRE_TLS_CERT": str(tls.cert), "DRAFTWIRE_TLS_KEY": str(tls.key)}
        port = service.ports()["--http-port"].rpartition(":")[2]
        subprocess.run([sys.executable, "-m", "draftwire_cli.probe", port], env=own, check=True)
        service.process.terminate()
        assert service.process.wait(60) == 0
    assert answer.token_ids == stock_greedy(zoo.target, PROMPT, 40)
    assert "API key is missing or wrong" in refused.stderr
    assert "swordfish" not in refused.stderr + service.log.read_text() + repr(Access(api_key=KEY))


def test_a_bad_secret_is_refused_without_being_shown(tmp_path):
    (tmp_path / "empty").write_text("\n")
    for cause, key, token in [
        ("one word", ApiKeyOptions(""), None),
        ("one word", ApiKeyOptions("swordfish é"), None),
        ("one word", ApiKeyOptions(api_key_file=tmp_path / "empty"), None),
        ("cannot read the API key", ApiKeyOptions(api_key_file=tmp_path / "none"), None),
        ("both as text and as a file", ApiKeyOptions("swordfish", tmp_path / "empty"), None),
        ("must differ", ApiKeyOptions("swordfish"), "swordfish"),
    ]:
        with pytest.raises(StartupError, match=cause) as failure:
            AccessOptions(key, DraftTokenOptions(token)).settings()
        assert "swordfish" not in str(failure.value)


async def test_a_bad_certificate_is_refused_by_name(zoo, pki):
    own = pki.verifier
    for cause, options in [
        ("no use without --tls-cert", {"drafter_ca": own.ca}),
        ("given together", {"tls_cert": own.cert}),
        ("missing.pem.*No such file", {"tls_cert": "missing.pem", "tls_key": own.key}),
        ("client.key", {"tls_cert": own.cert, "tls_key": pki.client.key}),
        ("verifier.key as PEM", {"tls_cert": own.cert, "tls_key": own.key, "client_ca": own.key}),
    ]:
        with pytest.raises(StartupError, match=cause):
            await AsyncExitStack().enter_async_context(
                running_verifier(zoo.target, access=AccessOptions(**options).settings())
            )


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_a_checkpoints_own_code_is_never_run(zoo, tmp_path, file):
    folder = shutil.copytree(zoo.target, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    kinds = {
        "AutoConfig": "own.A",
        "AutoModelForCausalLM": "own.B",
        "AutoTokenizer": [None, "own.C"],
    }
    fields = json.loads((folder / file).read_text()) | {"auto_map": kinds}
    (folder / file).write_text(json.dumps(fields))
    assert ModelRunner(ModelSettings(str(folder))).vocab_size == 259
    (folder / file).write_text(json.dumps(fields | {"model_type": "own", "tokenizer_class": "C"}))
    with suppress(StartupError):
        ModelRunner(ModelSettings(str(folder)))
    assert not (tmp_path / "ran").exists()
