"""Reads what the services export: spans from an OTLP receiver, and samples from /metrics."""

from dataclasses import dataclass, field

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

CALLER_TRACE, CALLER_SPAN = "ab" * 16, "cd" * 8
TRACEPARENT = f"00-{CALLER_TRACE}-{CALLER_SPAN}-01"


@dataclass
class Span:
    service: str
    name: str
    trace: str
    parent: str
    start: int
    end: int
    attributes: dict
    failed: bool
    children: list = field(default_factory=list)

    def named(self, name):
        return [child for child in self.children if child.name == name]

    def covered(self):
        """The share of its time in which some child runs."""
        total, reached = 0, self.start
        for child in self.children:
            total += max(0, min(child.end, self.end) - max(child.start, reached))
            reached = max(reached, child.end)
        return total / (self.end - self.start)


def roots(requests):
    """The spans whose parents were not exported. Children are in order of their start."""
    spans = {}
    for batch in (each for request in list(requests) for each in request.resource_spans):
        service = _values(batch.resource.attributes)["service.name"]
        for span in (each for scope in batch.scope_spans for each in scope.spans):
            spans[span.span_id.hex()] = Span(
                service,
                span.name,
                span.trace_id.hex(),
                span.parent_span_id.hex(),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                _values(span.attributes),
                span.status.code == span.status.STATUS_CODE_ERROR,
            )
    orphans = []
    for span in sorted(spans.values(), key=lambda each: each.start):
        parent = spans.get(span.parent)
        (parent.children if parent and parent.trace == span.trace else orphans).append(span)
    return orphans


def _values(attributes):
    def plain(value):
        inner = getattr(value, value.WhichOneof("value"))
        return [*map(plain, inner.values)] if value.HasField("array_value") else inner

    return {each.key: plain(each.value) for each in attributes}


async def scrape(address):
    """Gives a function that sums the samples with a name and some labels."""
    async with aiohttp.request("GET", f"http://{address}/metrics") as response:
        families = list(text_string_to_metric_families(await response.text()))

    def total(name, **labels):
        samples = [each for family in families for each in family.samples if each.name == name]
        assert samples, name
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    return total
