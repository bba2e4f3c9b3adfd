"""The target's own answers, with the hidden states that a head learns from, by transformers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Answer(NamedTuple):
    tokens: Tensor  # the prompt and the answer
    prompt_length: int
    features: Tensor  # [tokens - 1, aux_layers * width], in bf16 as on the wire
    finals: Tensor  # [tokens - 1, width]: what the target's LM head was given


@torch.no_grad()
def answers(
    model: Any,
    prompts: Sequence[list[int]],
    aux_layers: Sequence[int],
    *,
    samples: int,
    temperature: float,
    max_tokens: int,
) -> Iterator[Answer]:
    """Answers the prompts in one batch. The samples of a prompt share its prefill."""
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
    cache, new, states = None, tokens, []
    for step in range(max_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
        out = model.model(new, mask, positions, cache, use_cache=True, output_hidden_states=True)
        cache, final = out.past_key_values, out.last_hidden_state
        state = torch.cat(
            [*(out.hidden_states[aux_layer] for aux_layer in aux_layers), final], -1
        ).bfloat16()
        logits = model.lm_head(final[:, -1])
        if not step:
            cache.batch_repeat_interleave(samples)
            shared = (tokens, mask, state, logits)
            tokens, mask, state, logits = (each.repeat_interleave(samples, 0) for each in shared)
        if temperature:
            best = logits.topk(min(64, logits.shape[1]))
            new = best.indices.gather(1, (best.values / temperature).softmax(1).multinomial(1))
        else:
            new = logits.argmax(1, keepdim=True)
        tokens, mask = torch.cat([tokens, new], 1), torch.cat([mask, torch.ones_like(new)], 1)
        states.append(state)

    end, hidden = model.generation_config.eos_token_id, model.config.hidden_size
    for index, (row, state) in enumerate(zip(tokens, torch.cat(states, 1), strict=True)):
        length, answer = len(prompts[index // samples]), row[width:].tolist()
        start, stop = (
            width - length,
            width + (answer.index(end) + 1 if end in answer else max_tokens),
        )
        features, finals = (
            state[start : stop - 1].clone().split([len(aux_layers) * hidden, hidden], 1)
        )
        yield Answer(row[start:stop].clone(), length, features, finals)
