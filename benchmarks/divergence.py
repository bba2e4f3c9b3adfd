"""Measures how far a quantised model's next tokens stray from those of its weights in fp32."""

import json
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import urlopen

import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM

from draftwire.cache.pages import PageTable
from draftwire.models.runner import ModelRunner
from draftwire.settings import ModelSettings

QUESTIONS = Path(__file__).with_name("questions.jsonl")
LIKELIEST = 100  # llama.cpp reports so many tokens, and the rest count as one


def answer(runner: ModelRunner, prompt: list[int], most: int) -> tuple[list[int], Tensor]:
    """The greedy tokens, and the probabilities that each was chosen from."""
    table, tokens, rows = PageTable(runner.pool), list[int](), []
    table.reserve(len(prompt) + most)
    while len(tokens) < most and runner.checkpoint.eos_tokens.isdisjoint(tokens):
        [logits] = runner.forward([table.extend(tokens[-1:] or prompt, logit_rows=1)]).cpu()
        tokens.append(int(logits.argmax()))
        rows.append(logits.double().softmax(0))
    table.release()
    return tokens, torch.stack(rows)


def llama_cpp(url: str, prompt: list[int]) -> tuple[list[int], list[float]]:
    """The likeliest next tokens, and their logprobs."""
    request = {"prompt": prompt, "n_predict": 1, "n_probs": LIKELIEST, "cache_prompt": True}
    with urlopen(f"{url}/completion", json.dumps(request).encode()) as reply:
        [first] = json.load(reply)["completion_probabilities"]
    return [e["id"] for e in first["top_logprobs"]], [e["logprob"] for e in first["top_logprobs"]]


def report(name: str, exact: Tensor, own: Tensor) -> None:
    """Both are [positions, LIKELIEST]."""
    p, q = (torch.cat([e, 1 - e.sum(1, keepdim=True)], 1).clamp(min=1e-7) for e in (exact, own))
    divergences = (p * (p / q).log() + q - p).sum(1)
    same = (exact.argmax(1) == own.argmax(1)).sum()
    print(
        f"{name}: KL divergence {divergences.mean():.1e}, at most {divergences.max():.1e};"
        f" the same first choice at {same} of {len(p)} positions"
    )


def main(model: str, llama_server: str = "", questions: int = 8, max_tokens: int = 48) -> None:
    """Every system is asked at each position of our greedy answers."""
    runner = ModelRunner(ModelSettings(model, memory_fraction=0.1))
    with TemporaryDirectory() as folder:
        import_module("tests.formats.files").dequantised(model, Path(folder))
        wide: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    exact, ours, theirs = [], [], []
    for line in QUESTIONS.read_text().splitlines()[:questions]:
        chat = [{"role": "user", "content": json.loads(line)["prompt"]}]
        tokenizer = runner.checkpoint.tokenizer
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        tokens, own = answer(runner, prompt, max_tokens)
        with torch.inference_mode():
            logits = wide(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
        for position, row in enumerate(logits.double().softmax(1)):
            likeliest = row.topk(LIKELIEST).indices.tolist()
            if llama_server:
                likeliest, logprobs = llama_cpp(llama_server, prompt + tokens[:position])
                theirs.append(torch.tensor(logprobs, dtype=torch.float64).exp())
            exact.append(row[likeliest])
            ours.append(own[position, likeliest])
    report("Draftwire", torch.stack(exact), torch.stack(ours))
    if theirs:
        report("llama.cpp", torch.stack(exact), torch.stack(theirs))


if __name__ == "__main__":
    typer.run(main)
