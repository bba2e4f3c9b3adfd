"""All that the release made public is still there."""

from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from typer import Option, Typer

from tests.release import surface
from tests.release.surface import HERE, breaks, gathered, released
from tests.support.compose import needs, services_of


def assert_kept(part, today):
    assert released(part)
    found = breaks(released(part), gathered(today))
    assert not found, "\n".join(found)


def test_commands_keep_their_options_and_variables():
    assert_kept("command", surface.commands())


def test_public_names_keep_their_members_and_signatures():
    assert_kept("python", surface.python())


def test_compose_and_kubernetes_keep_their_names():
    assert_kept("deployment", surface.deployment())


def test_bench_reads_a_stored_prompt_file_and_keeps_its_fields(zoo, tmp_path):
    assert_kept("bench", surface.bench(zoo, tmp_path))


def test_the_services_keep_their_routes_metrics_spans_and_logs(zoo, tmp_path):
    assert_kept("service", surface.service(zoo, tmp_path))


@needs("docker-compose")
def test_a_stored_env_file_still_configures_compose(tmp_path):
    # Other models than the defaults show that this file was read.
    stored = tmp_path / "env"
    stored.write_text((HERE / "stored.env").read_text().replace("HuggingFaceTB/", "stored/"))
    drafter = services_of("compose.gpu.yaml", COMPOSE_ENV_FILES=str(stored))["drafter"]
    for name in ("DRAFTWIRE_MODEL", "DRAFTWIRE_DRAFT_MODEL"):
        assert drafter["environment"][name].startswith("stored/")


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        pytest.param(lambda a=0, b=1, c=2, *, d=3: 0, [], id="extended"),
        pytest.param(lambda a, b=1: 0, ["lost c=2"], id="removed"),
        pytest.param(lambda a, b=1, *, c=3: 0, ["lost c=2"], id="another default"),
        pytest.param(lambda a, c=2, b=1: 0, ["lost b at 1"], id="reordered"),
        pytest.param(lambda a, /, b=1, *, c=2: 0, ["now demands a by position"], id="unnamed"),
        pytest.param(lambda a, b=1, *, c=2, d: 0, ["now demands d"], id="required"),
    ],
)
def test_only_an_incompatible_signature_is_a_break(changed, expected):
    old, new = (
        gathered(surface.python(SimpleNamespace(__all__=["f"], f=each)))
        for each in (lambda a, b=1, *, c=2: 0, changed)
    )
    assert breaks(old, new) == [f"python f {each}" for each in expected]


def test_each_incompatible_option_is_a_break():
    def old(mode: Literal["a", "b"] = "a", size: int = 1, fast: bool = True, gone: str = ""): ...

    def new(
        size: Annotated[int, Option(min=1)],
        mode: Literal["a", "c"] = "a",
        quick: Annotated[bool, Option("--fast")] = True,
        added: str = "",
    ): ...

    def recorded(command):
        app = Typer(add_completion=False, callback=lambda: None)
        app.command("run", context_settings={"auto_envvar_prefix": "X"})(command)
        return gathered(surface.commands(app))

    assert breaks(recorded(old), recorded(new)) == [
        "command run --fast lost --no-fast",
        "command run --fast lost X_FAST",
        "command run --gone is gone",
        "command run --mode lost choice=b",
        "command run --size lost default=1",
        "command run --size now demands min=1",
        "command run now demands --size",
    ]
