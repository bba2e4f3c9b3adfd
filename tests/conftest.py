"""Imports here are late: gpu-check runs some of the tests with no CPU kernels built."""

import os
import signal

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    about = "Test the CUDA path alone, on a GPU or on its host stand-in."
    parser.addoption("--cuda", choices=["gpu", "host"], help=about)


def pytest_configure(config):
    # A shell's background jobs ignore SIGINT, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("cuda") != "gpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    # Threads that spin at a barrier crawl on a core that another worker is using.
    if worker := getattr(config, "workerinput", None):
        cores, index = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[index :: worker["workercount"]] or cores)


def pytest_generate_tests(metafunc):
    """`kernels` is each CPU build that runs here. `sampler` is those, and the CUDA path."""
    if {"kernels", "sampler"}.isdisjoint(metafunc.fixturenames):
        return
    builds = []
    if not metafunc.config.getoption("cuda"):
        from draftwire.backends.cpu.native import INSTRUCTION_SETS as builds
    for name, more in (("kernels", []), ("sampler", ["cuda"])):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, builds + more, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("cuda") == "gpu":
        items[:] = [item for item in items if not item.get_closest_marker("host_only")]


@pytest.hookimpl(optionalhook=True)
def pytest_asyncio_loop_factories(config, item):
    import uvloop

    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.models import Zoo

    return Zoo(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def gpu(pytestconfig):
    """The GPU that `--device cuda` means from now on."""
    from draftwire.backends.cuda import gpu
    from tests.support import host_gpu as host

    if pytestconfig.getoption("cuda") != "gpu":
        host.install()
    else:  # or each tiny model would plan for all the memory that the others have left
        gpu.Gpu.free_memory = lambda _: host.HostGpu.total_memory
    return gpu.Gpu("cuda")


def use_build(request, monkeypatch):
    """Switches to the CPU build that is the parameter, with an odd number of threads."""
    from draftwire.backends.cpu import native

    build = native.load(request.param)
    monkeypatch.setattr(native, "kernels", build)
    build.set_thread_count(3)
    request.addfinalizer(lambda: build.set_thread_count(native.THREADS))
    return build


kernels = pytest.fixture(use_build, name="kernels")


@pytest.fixture
def sampler(request, monkeypatch):
    """Takes and gives tensors on the CPU, wherever it runs."""
    if request.param == "cuda":
        from tests.support.cuda import RoundTripSampler

        return RoundTripSampler(request.getfixturevalue("gpu"))
    from draftwire.backends.cpu.sampling import CpuSampler

    use_build(request, monkeypatch)
    return CpuSampler()
