"""Groups of options that several commands share."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from typer import Argument, Context, Option

from drafter_svc.settings import (
    NGRAM,
    OF_THE_TARGET,
    DrafterSettings,
    LookupSettings,
    Method,
    TreeLimits,
)
from draftwire.errors import DraftwireError
from draftwire.sampling.settings import Sampling
from draftwire.settings import ModelSettings, gpu_index
from verifier_svc.settings import Overlap, OverlapOption, VerifierSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRIVATE_PORTS = VerifierSettings(ModelSettings(), port=0, draft_port=0, http_port=0)

ModelName = Annotated[
    str, Option(help="The target: a hub name, a folder, a GGUF file, or REPOSITORY:Q4_K_M.")
]
ModelArgument = Annotated[str | None, Argument(metavar="MODEL", help="The same as --model.")]
Raw = Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")]


@dataclass(frozen=True)
class DraftingOptions:
    method: Annotated[
        Method | None,
        Option(
            help="How tokens are drafted. By default, what the draft is. With none, auto, or"
            " suffix for a drafter on its own."
        ),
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
    lookup_memory: Annotated[
        float, Option(help="The MB in which lookup remembers earlier answers; 0 for none.")
    ] = LookupSettings.memory
    feature_layer: Annotated[
        list[int] | None,
        Option(help="Give a head the target's state after this many layers. Repeatable."),
    ] = None
    limits: TreeLimits = field(default_factory=TreeLimits)
    int8_draft: Annotated[
        bool, Option(help="On a CPU, round the draft's weights, to 8 bits or fewer.")
    ] = True
    draft_bits: Annotated[
        int | None, Option(help="4, 5 or 8. By default 4 for self, 5 for a model, 8 for a head.")
    ] = None

    def settings(
        self, draft: ModelSettings, target: ModelSettings | None, alone: Method = Method.SUFFIX
    ) -> DrafterSettings:
        """If no draft was given, its name is empty, and the method is by default `alone`."""
        method = self.method or (None if draft.name else alone)
        if draft.name and method == Method.AUTO:
            method = None
        if not draft.name and target and method in OF_THE_TARGET:
            draft = replace(draft, name=target.name, revision=target.revision)
        usual = NGRAM if method == Method.NGRAM else LookupSettings()
        longest = (
            max(usual.max_match, self.min_match or 1) if self.max_match is None else self.max_match
        )
        shortest = min(usual.min_match, longest) if self.min_match is None else self.min_match
        return DrafterSettings(
            draft,
            method=method,
            target=target,
            feature_layers=tuple(self.feature_layer or ()),
            lookup=LookupSettings(shortest, longest, self.lookup_memory),
            with_lookup=self.lookup,
            limits=self.limits,
            rounds=self.int8_draft,
            bits=self.draft_bits,
        )


@dataclass(frozen=True, kw_only=True)
class PairOptions:
    """A verifier and its drafter, for the commands that start both."""

    model: ModelName = DEFAULT_MODEL
    draft_model: Annotated[
        str | None,
        Option(help="Named as --model is. Only the default target has a default draft."),
    ] = None
    draft_revision: Annotated[str | None, Option(help="--revision for the draft model.")] = None
    draft_device: Annotated[
        str | None, Option(help="--device for the draft model. By default, the same.")
    ] = None
    overlap: OverlapOption = VerifierSettings.overlap
    in_process: Annotated[
        bool, Option("--in-process", help="Run the drafter inside the verifier's process.")
    ] = False
    target: ModelSettings
    drafting: DraftingOptions

    def __post_init__(self) -> None:
        if self.in_process and self.overlap == Overlap.ON:
            raise DraftwireError("--overlap on needs two processes, and --in-process has one")

    def verifier(self, listening: VerifierSettings = PRIVATE_PORTS) -> VerifierSettings:
        model = replace(self.target, name=self.model)
        return replace(listening, model=model, overlap=self.overlap)

    def drafter(self) -> DrafterSettings:
        is_default = self.model == DEFAULT_MODEL and self.drafting.method in (
            None,
            Method.MODEL,
            Method.AUTO,
        )
        name = self.draft_model or (DEFAULT_DRAFT_MODEL if is_default else "")
        # The draft keeps its own context limit, which may be below the target's.
        device = self.draft_device or self.target.device
        draft = replace(
            self.target, name=name, revision=self.draft_revision, device=device, max_context=None
        )
        is_beside = self.target.device != "cpu" and gpu_index(device) == gpu_index(
            self.target.device
        )
        draft = replace(draft, is_beside_target=is_beside)
        return self.drafting.settings(draft, self.verifier().model, Method.AUTO)


DEFAULT_PAIR = PairOptions(target=ModelSettings(), drafting=DraftingOptions())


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


def is_given(context: Context, name: str, *sources: str) -> bool:
    """Whether an option's value came from one of these, by the names of click's sources."""
    source = context.get_parameter_source(name)
    return source is not None and source.name in sources


def model_named(argument: str | None, context: Context) -> str:
    """The argument takes precedence over the environment, as an option would."""
    option: str = context.params["model"]
    if argument not in (None, option) and is_given(context, "model", "COMMANDLINE"):
        raise DraftwireError(f"two models are named: {argument}, and {option} by --model")
    return option if argument is None else argument
