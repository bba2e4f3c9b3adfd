"""transformers' own plain and assisted generation, as systems to compare with."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, DynamicCache

from draftwire import DraftwireError, Request
from draftwire.settings import ModelSettings
from draftwire.weights.checkpoint import Checkpoint
from draftwire_cli.bench.systems import Answer, System
from draftwire_cli.terminal import console
from draftwire_cli.timing import Stopwatch

SAMPLING = "temperature", "top_k", "top_p", "min_p"


class TransformersPeer:
    """Times stock `generate`, from a cache that already holds the prompt.

    Only decoding is compared. A bf16 prefill takes minutes on a CPU without bf16 instructions,
    so the prompt is prefilled in fp32, outside the timing.
    """

    def __init__(self, target: ModelSettings, draft: ModelSettings | None, dtype: str) -> None:
        def load(model: ModelSettings) -> Any:
            return AutoModelForCausalLM.from_pretrained(
                model.name, revision=model.revision, dtype=dtype, trust_remote_code=False
            )

        self._target = load(target)
        self._prefilled: dict[tuple[object, ...], DynamicCache] = {}
        self.systems: dict[str, System] = {f"transformers {dtype} plain": self._answer}
        if draft and _vocabulary(draft) != _vocabulary(target):
            console.print("transformers is timed with no assistant, as the tokenizers differ")
        elif draft:
            assistant = load(draft)
            self.systems[f"transformers {dtype} assisted"] = lambda request: self._answer(
                request, assistant_model=assistant
            )

    @torch.inference_mode()
    def _answer(self, request: Request, **options: Any) -> Answer:
        prompt, sampling = tuple(request.prompt), request.sampling
        if not sampling.greedy:
            options |= {name: getattr(sampling, name) for name in SAMPLING}
        if sampling.seed is not None:
            torch.manual_seed(sampling.seed)
        cache = self._prefill(prompt)
        streamer = _Streamer()
        skip = partial(_skip_cached, cached=cache.get_seq_length())
        with self._target.register_forward_pre_hook(skip, with_kwargs=True):
            tokens = self._generate(
                prompt,
                cache,
                max_new_tokens=request.max_tokens,
                do_sample=not sampling.greedy,
                streamer=streamer,
                **options,
            )
        return Answer(tokens, streamer.stopwatch, is_prefill_timed=False)

    def _generate(
        self, prompt: tuple[object, ...], cache: DynamicCache, **options: Any
    ) -> tuple[int, ...]:
        ids = torch.tensor([prompt])
        # `past_key_values` is deprecated, but is the one name that all of transformers 5 takes.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            try:
                output = self._target.generate(
                    ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **options
                )
            except (ValueError, RuntimeError) as error:
                raise DraftwireError(f"generate failed: {error}") from None
        return tuple(output[0, len(prompt) :].tolist())

    def _prefill(self, prompt: tuple[object, ...]) -> DynamicCache:
        if prompt not in self._prefilled:
            cache = DynamicCache(config=self._target.config)
            self._prefilled = {prompt: cache}  # all the prompts' caches would not fit in memory
            if len(prompt) > 1:
                with _Fp32Products():
                    self._generate(prompt[:-1], cache, max_new_tokens=1)
        return copy.deepcopy(self._prefilled[prompt])


def _vocabulary(model: ModelSettings) -> str:
    return Checkpoint(model.name, model.revision).tokenizer_fingerprint


def _skip_cached(_: Any, __: Any, inputs: dict[str, Any], *, cached: int) -> None:
    """Assisted generation starts with the whole prompt, whatever the cache holds."""
    if inputs["position_ids"][0, 0] == 0:
        for name in ("input_ids", "position_ids"):
            inputs[name] = inputs[name][:, cached:]


class _Streamer:
    """`generate` puts the prompt first, and then the tokens of each step."""

    def __init__(self) -> None:
        self.stopwatch, self._started = Stopwatch(), False

    def put(self, tokens: torch.Tensor) -> None:
        if self._started:
            self.stopwatch.arrived(tokens.numel())
        self._started = True

    def end(self) -> None:
        pass


class _Fp32Products(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.linear:
            widened = (None if each is None else each.float() for each in args)
            return func(*widened).to(args[0].dtype)
        return func(*args, **kwargs or {})
