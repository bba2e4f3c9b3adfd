"""The options of `generate` that make up its request."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from draftwire import Guide, Message, Request, RequestError, Sampling
from draftwire_cli.options import FilterOptions, Temperature


@dataclass(frozen=True)
class PenaltyOptions:
    repetition_penalty: Annotated[
        float, Option(help="Above 1, discourages tokens of the prompt and the answer.")
    ] = Sampling.repetition_penalty
    presence_penalty: Annotated[
        float, Option(help="Above 0, discourages tokens of the answer.")
    ] = Sampling.presence_penalty
    frequency_penalty: Annotated[
        float, Option(help="Above 0, discourages tokens by how often the answer has them.")
    ] = Sampling.frequency_penalty


@dataclass(frozen=True)
class GuideOptions:
    json_schema: Annotated[
        Path | None, Option(help="A file with a JSON Schema that the answer must fit.")
    ] = None
    regex: Annotated[str | None, Option(help="A pattern that the whole answer must match.")] = None
    choice: Annotated[list[str] | None, Option(help="An answer that may be given. Repeatable.")] = (
        None
    )

    def guide(self) -> Guide | None:
        if self == GuideOptions():
            return None
        schema = read_text(self.json_schema) if self.json_schema else None
        return Guide(json_schema=schema, regex=self.regex, choice=self.choice or ())


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    max_tokens: Annotated[
        int | None, Option(help="The most tokens in the answer. By default, all that fit.")
    ] = None
    min_tokens: Annotated[int, Option(help="The fewest tokens before it may stop.")] = 0
    stop: Annotated[
        list[str] | None, Option(help="End the answer before this text. Repeatable.")
    ] = None
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Go on past an end-of-sequence token.")
    ] = False
    prediction: Annotated[
        Path | None, Option(help="A file with a text that much of the answer should equal.")
    ] = None
    reasoning_effort: Annotated[
        str, Option(help="For the chat template, such as low or high. none turns reasoning off.")
    ] = ""
    temperature: Temperature = Sampling.temperature
    filters: FilterOptions
    penalties: PenaltyOptions
    form: GuideOptions

    def request(self, prompt: str | list[Message]) -> Request:
        return Request(
            prompt,
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            stop=self.stop or (),
            ignore_eos=self.ignore_eos,
            sampling=replace(self.filters.sampling(self.temperature), **vars(self.penalties)),
            guide=self.form.guide(),
            reasoning_effort=self.reasoning_effort,
            prediction=read_text(self.prediction) if self.prediction else "",
        )


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not UTF-8") from None
