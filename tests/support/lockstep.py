"""Both engines in one thread, taking turns when the test says, over encoded messages."""

from concurrent.futures import wait
from dataclasses import dataclass, field
from functools import cache, partial
from random import Random

import numpy as np
from transformers import AutoTokenizer

from drafter_svc.engine.engine import Engine as DrafterEngine
from drafter_svc.methods.base import Drafter
from drafter_svc.methods.model import ModelDrafter
from drafter_svc.settings import TreeLimits
from draftwire import Request, RequestError, Sampling
from draftwire.models.runner import ModelRunner
from draftwire.protocol.speculation import Hello
from draftwire.sampling.tree import Tree
from draftwire.settings import ModelSettings
from verifier_svc.engine.engine import Engine
from verifier_svc.engine.prompt import Prompt
from verifier_svc.limits import Limits
from verifier_svc.loop import EngineLoop
from verifier_svc.settings import ChatSettings, Overlap, VerifierSettings
from verifier_svc.speculation.connection import Dismissal, DrafterConnection
from verifier_svc.speculation.costs import Costs
from verifier_svc.speculation.handshake import welcome_of

GREEDY = Sampling(temperature=0)
PROCESSED = Sampling(temperature=0, logit_bias={0: 0})  # the same, by way of logits processors


def fixed(depth, children, nodes=None, min_score=0):
    """Limits under which no timing can change a tree."""
    return TreeLimits(depth, children, nodes, min_score, fixed_budget=True)


FULL_TREES = fixed(3, 3, 9)


def greedy(prompt, max_tokens, **options):
    return Request(prompt, max_tokens=max_tokens, sampling=GREEDY, **options)


def model_drafter(name, limits=FULL_TREES, **options):
    return ModelDrafter(ModelRunner(ModelSettings(name, **options), draft=True), limits)


def simulate_a_large_target(monkeypatch, row=0.02):
    """The planner learns that a pass takes minutes, and a row `row` of what a sequence takes.

    Beside such passes the real time of drafting is nothing, and so no timing sways a plan.
    """
    record = Costs.record

    def simulated(self, rows, sequences, context, seconds):
        record(self, rows, sequences, context, 60 * context * (sequences + row * rows))

    monkeypatch.setattr(Costs, "record", simulated)


def record_passes(runner):
    """A list that gets, for each pass from now on, the rows of each span."""
    passes, states = [], runner.states

    def record(spans):
        passes.append([len(span.tokens) for span in spans])
        return states(spans)

    runner.states = record
    return passes


def record_logits(drafter):
    """A list that gets each level's parents and logits, for requests that have processors."""
    levels, logits = [], drafter.logits

    def record(states, parents):
        levels.append(
            ([(tuple(each.tokens), path) for each, path in parents], logits(states, parents))
        )
        return levels[-1][1]

    drafter.logits = record
    return levels


@cache
def _compiler(name):
    from draftwire.sampling.grammar.compiler import GrammarCompiler  # gpu-check may lack llguidance

    return GrammarCompiler(AutoTokenizer.from_pretrained(name))


@cache
def _chat(name):
    from verifier_svc.chat.chat import Chat  # and it may have an older transformers

    return Chat(AutoTokenizer.from_pretrained(name), ChatSettings(), Limits())


def compiled(runner, guide):
    """A future that is already done."""
    wait([grammar := _compiler(runner.checkpoint.name).compile(guide)])
    return grammar


class ScriptedDrafter(Drafter):
    """Proposes a chain that follows `script`, a whole sequence's tokens."""

    max_context = 10_000

    def __init__(self, script):
        self._script = script

    def open(self, sequence):
        pass

    def reserve(self, sequence):
        return True

    def prefill(self, sequences):
        return sequences

    def draft(self, sequences):
        chains = [tuple(self._script[len(each.tokens) :][: each.budget]) for each in sequences]
        return [Tree(tuple(range(-1, len(c) - 1)), c, (1.0,) * len(c)) for c in chains]

    def rollback(self, sequence, path):
        pass

    def close(self, sequence):
        pass


class UnrulyDrafter(ScriptedDrafter):
    """Before each right token stands a wrong sibling."""

    def draft(self, sequences):
        trees = []
        for chain in super().draft(sequences):
            right = chain.tokens[: len(chain) // 2]
            tokens = tuple(each for token in right for each in ((token + 7) % 256, token))
            parents = tuple(node // 2 * 2 - 1 for node in range(len(tokens)))
            trees.append(Tree(parents, tokens, (1.0,) * len(tokens)))
        return trees


@dataclass
class Answer:
    steps: list = field(default_factory=list)
    sequence: object = None

    @property
    def tokens(self):
        steps = [step for step in self.steps if not isinstance(step, RequestError)]
        return tuple(token for step in steps for token in step.tokens)

    @property
    def text(self):
        return "".join(each.text for each in self.pieces)

    @property
    def pieces(self):
        return [piece for step in self.steps for piece in step.pieces]

    @property
    def reasoning(self):
        return "".join(each.reasoning for each in self.pieces)

    @property
    def calls(self):
        return [(call.name, call.arguments) for each in self.pieces for call in each.calls]

    @property
    def scores(self):
        return [score for step in self.steps for score in step.scores]

    @property
    def output(self):
        """All that a drafter must not change."""
        parts = self.text, self.reasoning, self.calls, self.usage.reasoning_tokens
        return self.tokens, parts, self.scores, self.steps[-1].finish_reason

    @property
    def usage(self):
        return self.steps[-1].usage


class Attached:
    """A drafter's end of a stream, with the messages that are on their way in each direction."""

    def __init__(self, loop, drafter, hello, encoded, shared=None, scope=""):
        self._encoded, engine = encoded, loop.engine
        self._pool, self.inbox, self.outbox, self.dismissal = loop.drafters, [], [], None
        welcome = welcome_of(engine.target)
        random, compile_guide = np.random.default_rng(0), partial(compiled, engine.target)
        compile_guide = None if drafter.tokenizer is None else compile_guide
        self.engine = shared or DrafterEngine(drafter, hello, compile_guide)
        self.session = self.engine.new_session(welcome, self.outbox.append, random, scope)
        self.engine.attach(self.session)
        self.connection = DrafterConnection(
            "test", hello, self.inbox.append, engine.scheduler, is_in_process=not encoded
        )
        self._pool.attach(self.connection)

    def listen(self):
        while self.inbox:
            events = self.inbox.pop(0)
            if isinstance(events, Dismissal):
                self.dismissal = events
            else:
                self.session.receive(self._sent(events, "verifier"))

    def answer(self):
        while self.outbox:
            self._pool.receive(self.connection, self._sent(self.outbox.pop(0), "drafter"))

    def _sent(self, events, side):
        if not self._encoded:
            return events
        # Late, since gpu-check may lack a protobuf for these.
        from draftwire.protocol.wire import speculation as wire

        if side == "drafter":
            return wire.decode_drafter_events(wire.encode_drafter_events(events))
        message = wire.pb.SpeculateResponse.FromString(wire.encode_verifier_events(events))
        return wire.decode_verifier_events(message)

    def settle(self):
        self.listen()
        while self.engine.work():
            pass
        self.answer()

    def dawdle(self, rng):
        """Settles only in part, so that verdicts also come while it is drafting ahead."""
        self.listen()
        for _ in range(rng.randint(1, 6)):
            self.engine.work()
        self.answer()

    def leave(self):
        self._pool.detach(self.connection)
        self.engine.detach(self.session)


class Lockstep:
    def __init__(
        self, target, *, draft_timeout=600, patience=600, encoded=True, overlap=False, **options
    ):
        """`target` is a model's folder, or a runner to use again."""
        settings = ModelSettings(str(target), **options)
        self.target = ModelRunner(settings) if isinstance(target, str) else target
        overlap = Overlap.ON if overlap else Overlap.OFF
        verifier = VerifierSettings(
            settings, draft_timeout=draft_timeout, draft_patience=patience, overlap=overlap
        )
        self.engine = Engine(self.target, verifier, Random(0))
        self.loop = EngineLoop(self.engine, verifier)
        self.attached, self._encoded = [], encoded
        self.dawdling = None  # a Random, if the drafters are to lag

    def attach(self, drafter, *, max_nodes=FULL_TREES.nodes, max_sequences=64, planned=False):
        sizes = drafter.max_context, max_sequences, max_nodes
        hello = Hello(
            "",
            *sizes,
            features=drafter.features,
            fixed_budget=not planned,
            modes=drafter.modes,
            cache_tokens=drafter.cache_tokens,
            kv=drafter.kv,
        )
        self.attached.append(Attached(self.loop, drafter, hello, self._encoded))
        return self.attached[-1]

    def share(self, other, scope):
        """Attaches a drafter that works for another verifier already."""
        own = other.engine
        self.attached.append(Attached(self.loop, own.drafter, own.hello, self._encoded, own, scope))
        return self.attached[-1]

    def submit(self, request, sample_index=0, prediction=()):
        answer = self._answer(self._prompt(request, prediction), request, sample_index)
        self.engine.scheduler.add(answer.sequence)
        return answer

    def submit_samples(self, request, prediction=()):
        """All of them, as one call."""
        prompt = self._prompt(request, prediction)
        answers = [self._answer(prompt, request, each) for each in range(request.samples)]
        self.engine.scheduler.add(*(each.sequence for each in answers))
        return answers

    def _prompt(self, request, prediction):
        prompt, checkpoint = Prompt([*request.prompt], request.guide), self.target.checkpoint
        if request.is_chat:
            text, guide, reader = _chat(checkpoint.name).prepare(request)
            tokens = checkpoint.tokenizer.encode(text, add_special_tokens=False)
            prompt = Prompt(tokens, guide, reader=reader)
        prompt.grammar = prompt.guide and compiled(self.target, prompt.guide).result()
        prompt.prediction = tuple(prediction)
        return prompt

    def _answer(self, prompt, request, sample_index):
        answer = Answer()
        answer.sequence = self.engine.new_sequence(
            prompt, request, answer.steps.append, sample_index
        )
        return answer

    def step(self):
        """One step of the verifier, then the drafters' work. False once idle."""
        busy = self.loop.step() is not None
        for drafter in self.attached:
            if drafter.connection in self.loop.drafters.connections:
                if busy and self.dawdling:
                    drafter.dawdle(self.dawdling)
                else:
                    drafter.settle()
        return busy

    def run(self, *requests):
        answers = [self.submit(request) for request in requests]
        while self.step():
            pass
        return answers
