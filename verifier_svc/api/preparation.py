"""Makes a request ready for the engine. Its slow parts run on threads, off the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast

from draftwire.errors import RequestError
from draftwire.protocol.generation import ModelInfo, Request
from draftwire.sampling.grammar.compiler import GrammarCompiler
from draftwire.sampling.guide import Grammar, Guide
from verifier_svc.api.prompts import encode_prediction, encode_text, require_fit
from verifier_svc.chat.tools import callable_tools, naming
from verifier_svc.engine.prompt import Prompt
from verifier_svc.engine.text import decode
from verifier_svc.limits import require_tokens
from verifier_svc.settings import VerifierSettings

if TYPE_CHECKING:
    from draftwire.sampling.grammar.state import GrammarState

FOR_CONVERSATIONS = ("tools", "reasoning_effort", "chat_template_kwargs", "continue_final_message")
TOKENIZED = 1 << 17  # the most tokens that a client may ask about, or else twice the context


class Preparer:
    def __init__(
        self,
        tokenizer: Any,
        info: ModelInfo,
        settings: VerifierSettings,
        on_abandoned: Callable[["asyncio.Future[GrammarState]"], object] = lambda _: None,
    ) -> None:
        """`on_abandoned` is given a compilation that goes on after its call was cancelled."""
        from verifier_svc.chat.chat import Chat  # it imports transformers, which takes seconds

        self._tokenizer, self._info, self._limits = tokenizer, info, settings.limits
        self.chat = Chat(tokenizer, settings.chat, settings.limits)
        self._grammars, self._on_abandoned = GrammarCompiler(tokenizer), on_abandoned
        self._most_tokenized = max(TOKENIZED, 2 * info.max_context)
        self._tokenizing = asyncio.Lock()  # so that such calls leave threads for generation

    async def prepare(self, requests: Sequence[Request]) -> list[Prompt]:
        vocab_size, most = self._info.vocab_size, self._limits.max_prediction_tokens
        # The prompts of a call share one prediction.
        predict = cache(
            partial(encode_prediction, tokenizer=self._tokenizer, vocab_size=vocab_size, most=most)
        )

        def fitting(request: Request) -> Prompt:
            context, longest = self._info.max_context, self._limits.max_prompt_tokens
            prompt = self._encode(request, min(context, longest or context))
            require_fit(prompt.tokens, vocab_size, max_context=context, max_tokens=longest)
            return replace(prompt, prediction=predict(request.prediction))

        prompts = []
        for request in requests:
            prompts.append(prompt := await asyncio.to_thread(fitting, request))
            if prompt.guide:
                prompt.grammar = await self._grammar(prompt.guide, request)
        return prompts

    async def tokenize(self, request: Request, *, add_special_tokens: bool = True) -> list[int]:
        encode = partial(self._encode, request, self._most_tokenized, add_special_tokens)
        async with self._tokenizing:
            tokens = (await asyncio.to_thread(encode)).tokens
        self._require_few(tokens)
        return tokens

    async def detokenize(self, tokens: Sequence[int]) -> str:
        self._require_few(tokens)
        require_tokens("the request", tokens, self._info.vocab_size)
        async with self._tokenizing:
            return await asyncio.to_thread(
                decode, self._tokenizer, [*tokens], skip_special_tokens=False
            )

    def _encode(self, request: Request, most: int, add_special_tokens: bool = True) -> Prompt:
        """A text far beyond `most` tokens is not encoded to its end."""
        self._limits.check(request)
        encode = partial(encode_text, tokenizer=self._tokenizer, most=most)
        if request.is_chat:
            text, guide, reader = self.chat.prepare(request)
            tokens = encode(
                text, add_special_tokens=False, sanitize_control_tokens=self.chat.sanitizes
            )
            return Prompt(tokens, guide, reader=reader)
        for name in FOR_CONVERSATIONS:
            if getattr(request, name):
                raise RequestError(f"{name} needs messages, and not a plain prompt")
        if request.tool_choice not in ("auto", "none"):
            raise RequestError("tool_choice needs messages, and not a plain prompt")
        if isinstance(request.prompt, str):
            return Prompt(
                encode(request.prompt, add_special_tokens=add_special_tokens), request.guide
            )
        return Prompt([*cast(Sequence[int], request.prompt)], request.guide)

    def _require_few(self, tokens: Sequence[int]) -> None:
        if len(tokens) > self._most_tokenized:
            raise RequestError(f"at most {self._most_tokenized} tokens can be converted at once")

    async def _grammar(self, guide: Guide | Grammar, request: Request) -> "GrammarState":
        try:
            return await self._compile(guide)
        except RequestError:
            for tool in callable_tools(request):  # to say which is at fault, if one is
                if tool.parameters and (tool.strict or request.tool_choice != "auto"):
                    with naming(tool):
                        await self._compile(Guide(json_schema=tool.parameters))
            raise

    async def _compile(self, guide: Guide | Grammar) -> "GrammarState":
        compiled = asyncio.wrap_future(self._grammars.compile(guide))
        try:
            return await asyncio.shield(compiled)  # other calls may share it
        except asyncio.CancelledError:
            self._on_abandoned(compiled)
            raise
