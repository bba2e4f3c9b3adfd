"""Shows a command's options in sections."""

from dataclasses import fields
from typing import Any

from typer.core import TyperCommand

from drafter_svc.settings import DrafterPorts, TreeLimits
from draftwire.settings import ModelSettings
from draftwire_cli import access, options, request
from verifier_svc.limits import Limits
from verifier_svc.settings import ChatSettings, VerifierSettings

# Each member is an option's name, or a group for all of its options. The first to have one counts.
SECTIONS: dict[str, tuple[Any, ...]] = {
    "Sampling": ("temperature", options.FilterOptions, request.PenaltyOptions),
    "The answer": (request.RequestOptions, request.GuideOptions),
    "The model": ("model", "target_revision", "tensor_parallel", ModelSettings),
    "Drafting": (options.PairOptions, options.DraftingOptions, "draft_timeout", "draft_patience"),
    "Trees": (TreeLimits,),
    "Addresses": (DrafterPorts, "draft_host", "draft_port"),
    "Serving": (VerifierSettings, ChatSettings),
    "Limits": (Limits,),
    "TLS and secrets": (
        access.AccessOptions,
        access.ApiKeyOptions,
        access.DraftTokenOptions,
        access.DiallingOptions,
    ),
}
GENERAL = "Options"


class Sectioned(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {e: [] for e in ("Arguments", GENERAL, *SECTIONS)}
        for each in self.get_params(ctx):
            if row := each.get_help_record(ctx):
                is_argument = each.param_type_name == "argument"
                rows["Arguments" if is_argument else _section_of(each.name)].append(row)
        for title in filter(rows.get, rows):
            with formatter.section(title):
                formatter.write_dl(rows[title])


def _section_of(option: str | None) -> str:
    for title, members in SECTIONS.items():
        groups = (each for each in members if not isinstance(each, str))
        if option in members or any(option == e.name for group in groups for e in fields(group)):
            return title
    return GENERAL
