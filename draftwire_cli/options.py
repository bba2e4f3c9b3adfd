"""Groups of options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from typing import Annotated, Any

from typer import Option

from drafter_svc.settings import NGRAM, DrafterSettings, LookupSettings, Method, TreeLimits
from draftwire.errors import DraftwireError
from draftwire.sampling.settings import Sampling
from draftwire.settings import Dtype, ModelSettings
from draftwire_cli.listening import ListeningOptions
from verifier_svc.settings import Overlap, VerifierSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str, Option(help="The target: a hub name or a folder.")]
OverlapOption = Annotated[
    Overlap, Option(help="Draft while the target runs. auto does, if they share no core or GPU.")
]
Raw = Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")]


@dataclass(frozen=True)
class ModelOptions:
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = ModelSettings.device
    dtype: Annotated[Dtype, Option(help="How weights are held; auto rounds nothing.")] = Dtype.AUTO
    max_context: Annotated[
        int | None, Option(help="The most tokens in a sequence. By default, the model's limit.")
    ] = None
    max_batch: Annotated[int, Option(help="The most sequences at once.")] = ModelSettings.max_batch
    memory_fraction: Annotated[
        float | None,
        Option(help="The share of the memory left free by the weights that KV may take: 0.4."),
    ] = None
    prefill_chunk: Annotated[
        int | None, Option(help="Prompt tokens in one pass: 96 on a CPU, and 1024 on a GPU.")
    ] = None
    prefix_cache: Annotated[bool, Option(help="Reuse the KV of earlier prompts and answers.")] = (
        ModelSettings.prefix_cache
    )
    step_timeout: Annotated[
        float, Option(help="Seconds until a step is taken to hang, which ends the service.")
    ] = ModelSettings.step_timeout

    def settings(self, name: str) -> ModelSettings:
        return ModelSettings(name, **vars(self))


@dataclass(frozen=True)
class DraftingOptions:
    method: Annotated[
        Method | None,
        Option(help="How tokens are guessed. By default, what the draft is, or with none, suffix."),
    ] = None
    lookup: Annotated[
        bool, Option(help="Let a draft model's trees also follow repeats in the text.")
    ] = DrafterSettings.with_lookup
    min_match: Annotated[
        int | None, Option(help="The fewest tokens that a repeat must match: 1, or 2 for ngram.")
    ] = None
    max_match: Annotated[
        int | None, Option(help="The most tokens that are matched: 32, or 4 for ngram.")
    ] = None
    feature_layer: Annotated[
        list[int] | None,
        Option(help="Give a head the target's state after this many layers. Repeatable."),
    ] = None
    max_depth: Annotated[int, Option(help="The most levels in a tree.")] = TreeLimits.max_depth
    max_children: Annotated[int, Option(help="The most children of a node; 1 gives a chain.")] = (
        TreeLimits.max_children
    )
    max_nodes: Annotated[
        int | None,
        Option(help="The most nodes in a tree: 32, or depth + children - 1 for a fixed budget."),
    ] = None
    min_score: Annotated[
        float, Option(help="Leave out nodes whose estimated chance of acceptance is lower.")
    ] = TreeLimits.min_score
    fixed_budget: Annotated[
        bool, Option("--fixed-budget", help="Fill trees to these limits, whether or not it pays.")
    ] = TreeLimits.fixed_budget
    int8_draft: Annotated[bool, Option(help="On a CPU, round the draft's weights to 8 bits.")] = (
        True
    )

    def settings(self, draft: ModelSettings, target: ModelSettings | None) -> DrafterSettings:
        """The draft's name is empty if none was given."""
        if not draft.name and target and self.method == Method.MTP:
            draft = replace(draft, name=target.name, revision=target.revision)
        method = self.method or (None if draft.name else Method.SUFFIX)
        usual = NGRAM if method == Method.NGRAM else LookupSettings()
        longest = (
            max(usual.max_match, self.min_match or 1) if self.max_match is None else self.max_match
        )
        shortest = min(usual.min_match, longest) if self.min_match is None else self.min_match
        return DrafterSettings(
            replace(draft, int8=self.int8_draft),
            method=method,
            target=target,
            feature_layers=tuple(self.feature_layer or ()),
            lookup=LookupSettings(shortest, longest),
            with_lookup=self.lookup,
            limits=TreeLimits(
                self.max_depth, self.max_children, self.max_nodes, self.min_score, self.fixed_budget
            ),
        )


@dataclass(frozen=True, kw_only=True)
class PairOptions:
    """A verifier and its drafter, for the commands that start both."""

    model: Model = DEFAULT_MODEL
    draft_model: Annotated[
        str | None,
        Option(help="A hub name or a folder. Only the default target has a default draft."),
    ] = None
    draft_revision: Annotated[str | None, Option(help="--revision for the draft model.")] = None
    draft_device: Annotated[
        str | None, Option(help="--device for the draft model. By default, the same.")
    ] = None
    overlap: OverlapOption = VerifierSettings.overlap
    in_process: Annotated[
        bool, Option("--in-process", help="Run the drafter inside the verifier's process.")
    ] = False
    target: ModelOptions
    drafting: DraftingOptions

    def __post_init__(self) -> None:
        if self.in_process and self.overlap == Overlap.ON:
            raise DraftwireError("--overlap on needs two processes, and --in-process has one")

    def verifier(self, listening: ListeningOptions) -> VerifierSettings:
        return listening.settings(self.target.settings(self.model), self.overlap)

    def drafter(self) -> DrafterSettings:
        is_default = self.model == DEFAULT_MODEL and self.drafting.method in (None, Method.MODEL)
        name = self.draft_model or (DEFAULT_DRAFT_MODEL if is_default else "")
        # The draft keeps its own context limit, which may be below the target's.
        device = self.draft_device or self.target.device
        options = replace(
            self.target, revision=self.draft_revision, device=device, max_context=None
        )
        return self.drafting.settings(options.settings(name), self.target.settings(self.model))


DEFAULT_PAIR = PairOptions(target=ModelOptions(), drafting=DraftingOptions())


@dataclass(frozen=True)
class FilterOptions:
    top_k: Annotated[int, Option(help="Keep this many tokens; 0 is off.")] = Sampling.top_k
    top_p: Annotated[float, Option(help="Keep this much probability.")] = Sampling.top_p
    min_p: Annotated[float, Option(help="Drop tokens below this share of the likeliest.")] = (
        Sampling.min_p
    )
    seed: Annotated[int | None, Option(help="Makes a sampled answer repeatable.")] = None

    def sampling(self, temperature: float) -> Sampling:
        return Sampling(temperature=temperature, **vars(self))


Temperature = Annotated[float, Option(help="0 is greedy.")]


def ungrouped(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of a command's dataclass parameters as options of their own."""

    def leaves(group: Callable[..., Any]) -> list[inspect.Parameter]:
        return [
            leaf.replace(kind=leaf.KEYWORD_ONLY)
            for each in inspect.signature(group).parameters.values()
            for leaf in (leaves(each.annotation) if _is_group(each) else [each])
        ]

    def call(group: Callable[..., Any], values: dict[str, Any]) -> Any:
        return group(
            **{
                name: call(each.annotation, values) if _is_group(each) else values[name]
                for name, each in inspect.signature(group).parameters.items()
            }
        )

    def flat(**values: Any) -> None:
        call(command, values)

    parameters = leaves(command)
    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__annotations__ = {each.name: each.annotation for each in parameters}
    vars(flat)["__signature__"] = inspect.Signature(parameters)
    return flat


def _is_group(parameter: inspect.Parameter) -> bool:
    return is_dataclass(parameter.annotation)
