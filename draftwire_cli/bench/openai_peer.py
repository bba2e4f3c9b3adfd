"""Any server of OpenAI's completions API, as a system to compare with."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib import error, request

from draftwire import DraftwireError, Request, Sampling, Usage
from draftwire_cli.bench.systems import OURS, Answer, System
from draftwire_cli.timing import Stopwatch

TIMEOUT = 1800  # seconds of silence; a large batch may prefill for long
SALTED = "draftwire", "vllm"  # others may refuse a field that is not OpenAI's


class OpenAiPeer:
    """Asks the first model that the server lists. `url` is the base, such as .../v1."""

    def __init__(self, url: str, key: str | None = None) -> None:
        self._url, self._headers = url.rstrip("/"), {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        with self._call("models") as response:
            model = json.load(response)["data"][0]
            self._model, self._takes_salt = model["id"], model.get("owned_by") in SALTED

    def __call__(self, asked: Request) -> Answer:
        watch, texts, counts = Stopwatch(), [], None
        with self._call("completions", self._body(asked)) as response:
            for event in self._events(response):
                counts = event.get("usage") or counts
                for choice in event["choices"]:
                    if choice["text"] or choice.get("finish_reason"):
                        watch.arrived(1)
                        texts.append(choice["text"] or "")
            if not counts:
                raise DraftwireError(f"{self._url} sent no usage, so its tokens cannot be counted")
            # An event may hold several tokens or none, and only their total is told.
            del watch.arrivals[max(1, total := counts["completion_tokens"]) :]
            watch.arrivals[-1] = watch.arrivals[-1][0], total - len(watch.arrivals) + 1
            cached = (counts.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            usage = Usage(prompt_tokens=len(asked.prompt), cached_tokens=cached)
            return Answer("".join(texts), watch, usage=usage)

    def _body(self, asked: Request) -> dict[str, object]:
        sampling = asked.sampling
        optional = {name: getattr(sampling, name) for name in ("top_k", "min_p", "seed")}
        salt = {"cache_salt": asked.cache_salt} if self._takes_salt and asked.cache_salt else {}
        return (
            salt
            | {
                "model": self._model,
                "prompt": asked.prompt,
                "max_tokens": asked.max_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            | {name: value for name, value in optional.items() if value != getattr(Sampling, name)}
        )

    def _events(self, response: HTTPResponse) -> Iterator[Any]:
        for line in response:
            name, _, data = line.partition(b":")
            if name == b"data" and data.strip() not in (b"", b"[DONE]"):
                if "error" in (event := json.loads(data)):
                    raise DraftwireError(f"{self._url} failed: {event['error']}")
                yield event

    @contextmanager
    def _call(self, route: str, body: object = None) -> Iterator[HTTPResponse]:
        url, data = f"{self._url}/{route}", json.dumps(body).encode() if body else None
        try:
            with request.urlopen(request.Request(url, data, self._headers), None, TIMEOUT) as reply:
                yield reply
        except error.HTTPError as failure:
            said = failure.read(500).decode(errors="replace")
            raise DraftwireError(f"{url} answered {failure.code}: {said}") from None
        except (OSError, HTTPException) as failure:
            raise DraftwireError(f"no answer from {url}: {failure}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as failure:
            raise DraftwireError(f"{url} does not speak OpenAI's API: {failure!r}") from None


def peers_named(specs: list[str], key: str | None, *, is_cached: bool) -> dict[str, System]:
    servers: dict[str, System] = {}
    urls: set[str] = set()
    for spec in specs:
        if not (found := re.fullmatch(r"(?:(.+?)=)?(https?://\S+)", spec)):
            raise DraftwireError(f"--server must be NAME=http://HOST:PORT/v1, not {spec!r}")
        if (name := found[1] or found[2]) in {*OURS, *servers}:
            raise DraftwireError(f"two systems are named {name!r}")
        if is_cached and found[2] in urls:
            raise DraftwireError(f"{found[2]} is named twice, and would share its cache")
        urls.add(found[2])
        servers[name] = OpenAiPeer(found[2], key)
    return servers
