"""The messages of SpeculationService."""

import math
from collections.abc import Iterable
from dataclasses import asdict

from google.protobuf.wrappers_pb2 import UInt64Value

from draftwire.errors import ProtocolError, RequestError, reason_of
from draftwire.protocol.speculation import (
    Close,
    Crowding,
    Decline,
    Draft,
    DrafterEvent,
    FeatureNeeds,
    Features,
    Hello,
    KvFormat,
    Match,
    Mode,
    Open,
    Prices,
    Ready,
    Verdict,
    VerifierEvent,
    Welcome,
)
from draftwire.protocol.wire.generation import (
    decode_guide,
    decode_sampling,
    encode_guide,
    encode_sampling,
)
from draftwire.sampling.guide import Grammar, Guide
from draftwire.sampling.rules import Rules
from draftwire.sampling.tree import Proposal, Tree
from draftwire.v1 import speculation_pb2 as pb

LENGTH_DELIMITED = 2  # protobuf's wire type for bytes and messages


def encode_hello(hello: Hello) -> pb.SpeculateRequest:
    return pb.SpeculateRequest(hello=pb.Hello(**asdict(hello)))


def decode_hello(message: pb.SpeculateRequest) -> Hello:
    if not message.HasField("hello"):
        raise ProtocolError("the first message must be a hello")
    hello, asked = message.hello, message.hello.features
    needs = FeatureNeeds(tuple(asked.layers), asked.target_layers, asked.width)
    return Hello(
        hello.tokenizer_fingerprint,
        hello.max_context,
        hello.max_sequences,
        hello.max_nodes,
        hello.protocol_version,
        needs if hello.HasField("features") else None,
        hello.fixed_budget,
        tuple(hello.hardware),
        tuple(each for each in Mode if pb.Mode.ValueType(each) in hello.modes) or (Mode.MODEL,),
        hello.cache_tokens,
        _decode_kv(hello),
    )


def _decode_kv(message: pb.Hello | pb.Welcome) -> KvFormat | None:
    return (
        KvFormat(message.kv.fingerprint, message.kv.row_bytes) if message.HasField("kv") else None
    )


def encode_welcome(welcome: Welcome) -> bytes:
    return pb.SpeculateResponse(welcome=pb.Welcome(**asdict(welcome))).SerializeToString()


def decode_welcome(message: pb.SpeculateResponse) -> Welcome:
    welcome = message.welcome
    if min(welcome.vocab_size, welcome.max_nodes, welcome.max_proposal_tokens) < 1:
        raise ProtocolError("the first message must be a welcome, with sizes above 0")
    return Welcome(
        welcome.model,
        welcome.vocab_size,
        welcome.max_nodes,
        welcome.max_proposal_tokens,
        welcome.prefix_cache,
        _decode_kv(welcome),
    )


def encode_verifier_events(events: Iterable[VerifierEvent]) -> bytes:
    """A serialised SpeculateResponse. Protobuf's messages may be joined, to the same effect."""
    parts: list[bytes | memoryview] = []
    batch = pb.SpeculateResponse()
    for event in events:
        if isinstance(event, Features):
            parts += (batch.SerializeToString(), *_framed(event))
            batch.Clear()
            continue
        message = batch.events.add(sequence_id=event.sequence_id, traceparent=event.traceparent)
        match event:
            case Verdict():
                message.verdict.CopyFrom(_encode_verdict(event))
            case Open():
                message.open.CopyFrom(_encode_open(event))
            case Close():
                message.close.CopyFrom(pb.Close(tokens=event.tokens))
    return b"".join([*parts, batch.SerializeToString()])


def _framed(event: Features) -> tuple[bytes, memoryview]:
    """A header, and the data. By way of a message, those megabytes would be copied four times."""
    data = memoryview(event.data())
    header = b""
    for before, field in (
        (pb.Features(start=event.start), pb.Features.DATA_FIELD_NUMBER),
        (pb.VerifierEvent(sequence_id=event.sequence_id), pb.VerifierEvent.FEATURES_FIELD_NUMBER),
        (pb.SpeculateResponse(), pb.SpeculateResponse.EVENTS_FIELD_NUMBER),
    ):
        tag, length = _varint(field << 3 | LENGTH_DELIMITED), _varint(len(header) + data.nbytes)
        header = before.SerializeToString() + tag + length + header
    return header, data


def _varint(positive: int) -> bytes:
    return UInt64Value(value=positive).SerializeToString()[1:]


def decode_verifier_events(batch: pb.SpeculateResponse) -> list[VerifierEvent]:
    """One of a kind that is not known is a newer verifier's, and is skipped."""
    try:
        return [event for each in batch.events if (event := _decode_verifier_event(each))]
    except (RequestError, ValueError) as error:
        reason = reason_of(error) if isinstance(error, RequestError) else error
        raise ProtocolError(f"malformed open: {reason}") from None


def _decode_verifier_event(message: pb.VerifierEvent) -> VerifierEvent | None:
    match message.WhichOneof("event"):
        case "open":
            return _decode_open(message.sequence_id, message.open, message.traceparent)
        case "verdict":
            return _decode_verdict(message.sequence_id, message.verdict, message.traceparent)
        case "features":
            return Features(message.sequence_id, message.features.start, message.features.data)
        case "close":
            return Close(message.sequence_id, message.traceparent, tuple(message.close.tokens))
    return None


def _encode_verdict(event: Verdict) -> pb.Verdict:
    return pb.Verdict(
        step=event.step,
        path=event.path,
        tokens=event.tokens,
        node_budget=event.node_budget,
        prices=pb.Prices(**vars(event.prices)) if event.prices else None,
        early_trees=event.early_trees,
    )


def _decode_verdict(sequence_id: int, message: pb.Verdict, traceparent: str) -> Verdict:
    prices = Prices(tuple(message.prices.nodes), message.prices.second)
    return Verdict(
        sequence_id,
        message.step,
        tuple(message.path),
        tuple(message.tokens),
        message.node_budget,
        prices if message.HasField("prices") else None,
        message.early_trees,
        traceparent,
    )


def _encode_open(event: Open) -> pb.Open:
    rules = event.rules
    return pb.Open(
        tokens=event.tokens,
        prompt_length=event.prompt_length,
        sampling=encode_sampling(rules.sampling),
        sample_index=rules.sample_index,
        guide=encode_guide(rules.guide) if isinstance(rules.guide, Guide) else None,
        grammar=rules.guide.lark if isinstance(rules.guide, Grammar) else "",
        end_tokens=rules.end_tokens,
        min_tokens=rules.min_tokens,
        cache_salt=event.cache_salt,
        mode=pb.Mode.ValueType(event.mode),
        prediction=event.prediction,
    )


def _decode_open(sequence_id: int, message: pb.Open, traceparent: str) -> Open:
    rules = Rules(
        sampling=decode_sampling(message.sampling),
        sample_index=message.sample_index,
        guide=Grammar(message.grammar) if message.grammar else decode_guide(message),
        end_tokens=frozenset(message.end_tokens),
        min_tokens=message.min_tokens,
    )
    return Open(
        sequence_id,
        tuple(message.tokens),
        message.prompt_length,
        rules,
        message.cache_salt,
        traceparent,
        Mode(message.mode or Mode.MODEL),
        tuple(message.prediction),
    )


def encode_drafter_events(events: Iterable[DrafterEvent]) -> pb.SpeculateRequest:
    batch = pb.SpeculateRequest()
    for event in events:
        if isinstance(event, Crowding):
            batch.events.add(crowding=event.sequences)
            continue
        message = batch.events.add(sequence_id=event.sequence_id)
        match event:
            case Ready():
                message.ready.CopyFrom(pb.Ready(seconds=event.seconds))
            case Decline():
                message.decline.SetInParent()
            case Match():
                message.match.SetInParent()
            case Draft(_, step, tree, assumed, seconds):
                message.tree.CopyFrom(
                    pb.Tree(
                        step=step,
                        parents=tree.parents,
                        tokens=tree.tokens,
                        scores=tree.scores,
                        proposals=[pb.Proposal(**vars(each)) for each in tree.proposals],
                        assumed=assumed,
                        seconds=seconds,
                    )
                )
    return batch


def decode_drafter_events(batch: pb.SpeculateRequest) -> list[DrafterEvent]:
    return [_decode_drafter_event(message) for message in batch.events]


def _decode_drafter_event(message: pb.DrafterEvent) -> DrafterEvent:
    match message.WhichOneof("event"):
        case "ready":
            return Ready(message.sequence_id, _seconds(message.ready.seconds))
        case "decline":
            return Decline(message.sequence_id)
        case "match":
            return Match(message.sequence_id)
        case "crowding":
            return Crowding(message.crowding)
        case "tree":
            sent = message.tree
            proposals = tuple(
                Proposal(each.parent, tuple(each.tokens), tuple(each.draft_probs), each.chosen)
                for each in sent.proposals
            )
            tree = Tree(tuple(sent.parents), tuple(sent.tokens), tuple(sent.scores), proposals)
            return Draft(
                message.sequence_id, sent.step, tree, tuple(sent.assumed), _seconds(sent.seconds)
            )
    raise ProtocolError("the drafter sent an event of an unknown kind")


def _seconds(sent: float) -> float:
    if not 0 <= sent < math.inf:
        raise ProtocolError(f"seconds must be finite and not negative, and are {sent}")
    return sent
