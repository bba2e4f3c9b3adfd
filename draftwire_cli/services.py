"""`draftwire serve`, `verifier` and `drafter`."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from typer import Context, Option

from drafter_svc.settings import DrafterPorts, DrafterSettings
from draftwire.errors import StartupError
from draftwire.settings import ModelSettings, require_range
from draftwire.telemetry.logs import start_logging
from draftwire_cli import options
from draftwire_cli.access import (
    AccessOptions,
    ClientCa,
    DiallingOptions,
    DraftTokenOptions,
    serving_tls,
)
from draftwire_cli.launcher import launch
from draftwire_cli.process import Settings, leave, run_service
from draftwire_cli.ranks import own_part
from draftwire_cli.terminal import console, show_error
from verifier_svc.settings import VerifierSettings


def _in_range(ranks: int) -> int:
    require_range("--tensor-parallel", ranks, 1, 1024)
    return ranks


Ranks = Annotated[
    int,
    Option(
        "--tensor-parallel",
        "-tp",
        callback=_in_range,
        help="Split the target over this many GPUs, or processes on a CPU.",
    ),
]


def serve(
    name: options.ModelArgument = None,
    *,
    context: Context,
    pair: options.PairOptions,
    listening: VerifierSettings,
    access: AccessOptions,
    tensor_parallel: Ranks = 1,
) -> None:
    """Serve a model over gRPC and the OpenAI API, with a verifier and its drafter."""
    if pair.in_process and tensor_parallel > 1:
        raise StartupError(
            "--tensor-parallel needs a process for each rank, and --in-process has one"
        )
    pair = replace(pair, model=options.model_named(name, context))
    draft_host = listening.draft_host or VerifierSettings.host
    listening = replace(listening, draft_host=draft_host, access=access.settings())
    settings = pair.verifier(listening), pair.drafter()
    start_logging("serve", logging.INFO)
    launching = launch(
        *settings, in_process=pair.in_process, ranks=tensor_parallel, log_level=logging.INFO
    )
    with suppress(KeyboardInterrupt), launching as services:
        try:
            drafters, http = services.addresses["--draft-port"], services.addresses["--http-port"]
            console.print(
                f"ready on {services.address} for gRPC,"
                f" http{'s' * bool(listening.access.tls)}://{http}/v1 for the OpenAI API,"
                f" and {drafters} for drafters"
            )
            services.supervise()
        except KeyboardInterrupt:  # or SIGTERM
            services.drain(listening.shutdown_grace)


def verifier(
    *,
    model: options.ModelName = options.DEFAULT_MODEL,
    own: VerifierSettings,
    access: AccessOptions,
    tensor_parallel: Ranks = 1,
) -> None:
    """Serve the target model. It decodes plainly until a drafter attaches."""
    own = replace(own, model=replace(own.model, name=model), access=access.settings())
    with own_part(own, tensor_parallel) as settings:
        status = _run(settings)
    leave(status)


def drafter(
    *,
    verifier: Annotated[
        list[str] | None,
        Option(
            help="A verifier's --draft-port, as HOST:PORT. Repeatable, and a name means all of its"
            f" addresses. By default, {DrafterSettings.verifiers[0]}."
        ),
    ] = None,
    draft_model: Annotated[str, Option(help="A hub name, a folder or a GGUF file.")] = "",
    model: Annotated[
        str | None, Option(help="The target, which --method mtp and every other head need.")
    ] = None,
    target_revision: Annotated[str | None, Option(help="--revision for --model.")] = None,
    drafting: options.DraftingOptions,
    draft: ModelSettings,
    ports: DrafterPorts,
    token: DraftTokenOptions,
    dialling: DiallingOptions,
    client_ca: ClientCa = None,
) -> None:
    """Draft tokens for one verifier or several."""
    target = ModelSettings(model, target_revision) if model else None
    settings = drafting.settings(replace(draft, name=draft_model), target)
    tls = serving_tls(dialling.tls_cert, dialling.tls_key, client_ca)
    settings = replace(settings, ports=ports, tls=tls)
    settings = replace(settings, verifiers=tuple(verifier or settings.verifiers))
    leave(_run(replace(settings, verifier_tls=dialling.settings(), token=token.secret())))


def _run(settings: Settings) -> int:
    return run_service(settings, log_level=logging.INFO, report=lambda _: None, fail=show_error)
