import pytest
import uvloop
from hypothesis import settings

from draftwire.ops import native
from tests.support.models import Zoo

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("models"))


@pytest.fixture(params=native.INSTRUCTION_SETS)
def kernels(request, monkeypatch):
    """Runs the test on each build that this CPU can run, with an odd number of threads."""
    build = native.load(request.param)
    monkeypatch.setattr(native, "kernels", build)
    build.set_thread_count(3)
    yield build
    build.set_thread_count(native.THREADS)
