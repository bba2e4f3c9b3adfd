"""Picks the method that a drafter's options and checkpoint call for, and loads it.

Imports here are late: torch takes seconds, and lookup does without it.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from drafter_svc.methods.base import Drafter
from drafter_svc.methods.lookup import LookupDrafter, WithLookup
from drafter_svc.settings import DrafterSettings, Method
from draftwire.errors import StartupError

if TYPE_CHECKING:
    from draftwire.weights.repository import Progress, Repository

log = logging.getLogger(__name__)

# The heads that have a checkpoint of their own.
HEADS = Method.EAGLE3, Method.DFLASH, Method.DFLASH2, Method.DSPARK
# A method that may be asked for, with what its checkpoint looks like.
WHOLE_MODELS = (Method.MODEL, Method.MODEL), (Method.MODEL, Method.PARD), (Method.MTP, Method.MODEL)


def load_drafter(settings: DrafterSettings, progress: "Progress" = lambda _: None) -> Drafter:
    method = method_of(settings, progress)
    if settings.feature_layers and method not in HEADS:
        raise StartupError(f"--feature-layer is for {', '.join(HEADS)}, not for --method {method}")
    lookup = LookupDrafter(settings.lookup, settings.limits, remembers=settings.model.prefix_cache)
    if settings.is_lookup:
        return lookup
    held = replace(settings.model, bits=settings.bits_for(method))
    neural = _load_neural(replace(settings, model=held), method, progress)
    return WithLookup(neural, lookup) if settings.with_lookup else neural


def load_best(settings: DrafterSettings, progress: "Progress") -> tuple[Drafter, Method, str]:
    """For --method auto. Also gives the method that it took, and why."""
    from drafter_svc.methods.default import REASONS, Chooser

    chooser, objections = Chooser(settings, progress), []
    for method, reason in REASONS.items():
        try:
            return load_drafter(chooser.settings_for(method), progress), method, reason
        except StartupError as error:
            objections.append(f"not {method}, as {error}")
    if not settings.with_lookup:
        raise StartupError(f"--no-lookup leaves no way to draft: {'; '.join(objections)}")
    lookup = replace(settings, method=Method.SUFFIX, model=replace(settings.model, name=""))
    return load_drafter(lookup), Method.SUFFIX, "; ".join(objections)


def method_of(settings: DrafterSettings, progress: "Progress" = lambda _: None) -> Method:
    """The method that was asked for, or else the one that the checkpoint was made for."""
    asked = settings.method
    if asked and (settings.is_lookup or asked in (Method.SELF, Method.AUTO)):
        return asked
    from drafter_svc.methods.heads.prediction import is_for_mtp
    from draftwire.weights.repository import Repository

    repository = Repository(settings.model.name, settings.model.revision, progress)
    with repository.reading():
        found = _detect(repository, repository.config_json(), progress)
        if (asked, found) in WHOLE_MODELS:
            return asked or found
        if found == Method.MODEL and is_for_mtp(settings, repository, progress):
            found = Method.MTP
        if asked not in (None, found):
            raise ValueError(f"it is a draft for --method {found}, not {asked}")
    return asked or found


def _load_neural(settings: DrafterSettings, method: Method, progress: "Progress") -> Drafter:
    from drafter_svc.methods import dflash, dflash2, dspark, eagle3, mtp
    from drafter_svc.methods.heads.formats import head_weights
    from drafter_svc.methods.heads.target import Target
    from draftwire.weights.repository import Repository

    repository = Repository(settings.model.name, settings.model.revision)
    with repository.reading():
        if method in (Method.MODEL, Method.SELF, Method.PARD):
            return _load_whole(settings, method, progress)
        if method == Method.MTP:
            return mtp.MtpDrafter(settings, Target.of(settings.model), progress)
        if not settings.target:
            raise ValueError(f"a draft for --method {method} needs --model, its target")
        heads: dict[Method, Callable[..., Drafter]] = {
            Method.EAGLE3: eagle3.Eagle3Drafter,
            Method.DFLASH: dflash.DflashDrafter,
            Method.DFLASH2: dflash2.Dflash2Drafter,
            Method.DSPARK: dspark.DsparkDrafter,
        }
        head, target = heads[method], Target.of(settings.target)
        return head(settings, repository.config_json(), head_weights(repository, progress), target)


def _load_whole(settings: DrafterSettings, method: Method, progress: "Progress") -> Drafter:
    """A whole model can do without its target, and so may have no access to that."""
    from drafter_svc.methods import copy, model, pard, translated
    from drafter_svc.methods.heads.target import Target
    from drafter_svc.translation.dictionary import differ_only_by_added_tokens
    from draftwire.models.memory import Neighbour
    from draftwire.models.runner import ModelRunner
    from draftwire.weights.checkpoint import Checkpoint

    target = None
    try:
        target = (named := settings.target) and Checkpoint(named.name, named.revision, progress)
    except StartupError as error:
        log.warning("the draft's tokenizer is taken to be the target's: %s", error)

    def neighbour(_: ModelRunner) -> Neighbour:
        with suppress(StartupError):
            if target:
                return Target(target).as_neighbour()
        return Neighbour()

    runner = ModelRunner(settings.model, progress, draft=True, neighbour=neighbour)
    own = runner.checkpoint
    if target and target.tokenizer_fingerprint != own.tokenizer_fingerprint:
        if differ_only_by_added_tokens(own.tokenizer, target.tokenizer):
            own = target
        elif method != Method.PARD:
            log.info(
                "%s has another tokenizer than %s, so it drafts through text", own.name, target.name
            )
            return translated.TranslatedDrafter(runner, settings.limits, target)
    kinds = {Method.PARD: pard.PardDrafter, Method.SELF: copy.CopyDrafter}
    drafter = kinds.get(method, model.ModelDrafter)(runner, settings.limits)
    drafter.speak_for(own)
    return drafter


def _detect(repository: "Repository", config: dict[str, Any], progress: "Progress") -> Method:
    from drafter_svc.methods.heads.formats import head_weights

    if kind := config.get("speculators_model_type"):
        if kind not in HEADS:
            raise ValueError(f"its speculators_model_type is {kind}, not one of {', '.join(HEADS)}")
        return Method(kind)
    fields = config | (config.get("dflash_config") or {})
    architectures = " ".join(config.get("architectures") or ())
    if "DSpark" in architectures or fields.get("markov_rank"):
        return Method.DSPARK
    if "DFlash2" in architectures or fields.get("selector_rank"):
        return Method.DFLASH2
    if "dflash_config" in config or "DFlashDraftModel" in architectures:
        return Method.DFLASH
    if "pard_token" in config:
        return Method.PARD
    # An EAGLE-3 head in its first layout has the configuration of a plain Llama.
    may_be_head = "draft_vocab_size" in config or config.get("num_hidden_layers") == 1
    may_be_head |= not any(repository.folder.glob("t[oe]k*"))  # it has no tokenizer
    if may_be_head and "layers.0.hidden_norm.weight" in head_weights(repository, progress):
        return Method.EAGLE3
    return Method.MODEL
