"""`python -m benchmarks.eagle3 PROMPTS FOLDER`: trains a head on the target's own answers."""

import json
import time
from pathlib import Path
from typing import Any

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftwire_cli.options import DEFAULT_DRAFT_MODEL
from draftwire_cli.prompts import read_prompts
from tests.support.eagle3.answers import Answer, answers
from tests.support.eagle3.head import Head
from tests.support.eagle3.training import commonest_tokens, first_guesses, fit
from verifier_svc.api.prompts import encode_prompt

LONGEST_PROMPT = 130  # tokens; longer ones cost much and teach little
HELD_OUT = 8  # one prompt in this many
PROMPTS_AT_ONCE = 6


def main(
    prompts: Path,
    folder: Path,
    model: str = DEFAULT_DRAFT_MODEL,
    samples: int = 12,
    max_tokens: int = 80,
    draft_vocab: int = 8192,
    epochs: int = 4,
) -> None:
    torch.manual_seed(0)
    factory: Any = AutoModelForCausalLM
    target = factory.from_pretrained(model, dtype=torch.float32)
    tokenizer, config = AutoTokenizer.from_pretrained(model), target.config
    limits = {"vocab_size": config.vocab_size, "max_context": config.max_position_embeddings}
    encoded = [
        encode_prompt(p.content, tokenizer, **limits) for p in read_prompts(prompts, raw=False)
    ]
    short = [each for each in encoded if len(each) <= LONGEST_PROMPT]
    held_out = short[::HELD_OUT]
    training = sorted((each for each in short if each not in held_out), key=len)
    aux_layers = 2, config.num_hidden_layers // 2, config.num_hidden_layers - 3

    def say(text: str) -> None:
        print(f"{time.process_time() / 60:5.1f} CPU minutes: {text}", flush=True)

    data: list[Answer] = []
    for start in range(0, len(training), PROMPTS_AT_ONCE):
        some = training[start : start + PROMPTS_AT_ONCE]
        data += answers(
            target, some, aux_layers, samples=samples, temperature=0.9, max_tokens=max_tokens
        )
        say(f"{sum(len(a.tokens) - a.prompt_length for a in data)} tokens in {len(data)} answers")
    tests = [
        *answers(target, held_out, aux_layers, samples=1, temperature=0, max_tokens=max_tokens)
    ]

    head = Head(target, aux_layers, commonest_tokens(data, draft_vocab))

    def report(epoch: int, loss: float) -> None:
        hits = [hit for each in tests for hit in first_guesses(head, each)]
        say(f"epoch {epoch}, loss {loss:.2f}, held-out first tokens {sum(hits) / len(hits):.3f}")

    fit(head, data, epochs=epochs, batch=4, rate=1.5e-3, report=report)
    head.save(folder)
    scored = [
        {"prompt": prompt, "max_tokens": max_tokens, "hits": first_guesses(head, each)}
        for prompt, each in zip(held_out, tests, strict=True)
    ]
    (folder / "held_out.json").write_text(json.dumps(scored))


typer.run(main)
