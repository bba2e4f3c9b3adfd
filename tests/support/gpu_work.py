"""Records what the host asks of the stand-in for a GPU."""

import inspect
from collections import Counter
from contextlib import contextmanager

import torch
import triton.language as tl
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from draftwire.backends.cuda import driver
from tests.support.host_gpu import HostGpu

READS = {"cpu", "tolist", "item", "__bool__", "__float__", "__int__"}
ALLOCATIONS = {"empty", "empty_like", "new_empty", "lift_fresh"}


class GpuWork:
    """`counts` has the launches, copies, replays and waits. `programs` is all that was built."""

    def __init__(self, monkeypatch):
        self.counts, self.programs = Counter(), set()
        self._monkeypatch, self._depth, self._skips = monkeypatch, 0, False
        run, start, capture = InterpretedFunction.run, driver.start, HostGpu.capture

        def run_triton(kernel, *arguments, **options):
            self.programs.add(_specialisation(kernel.fn, arguments, options))
            with self._one("launches"):
                return None if self._skips else run(kernel, *arguments, **options)

        def start_cuda(launch):
            self.programs.add((launch.kernel, launch.program, launch.dtype))
            self._counted("launches", start)(launch)

        def capture_graph(gpu, work):
            self.programs.add(work)
            return self._counted("replays", capture(gpu, work))

        monkeypatch.setattr(InterpretedFunction, "run", run_triton)
        monkeypatch.setattr(driver, "start", start_cuda)
        monkeypatch.setattr(HostGpu, "capture", capture_graph)
        monkeypatch.setattr(HostGpu, "upload", self._counted("uploads", HostGpu.upload))
        monkeypatch.setattr(HostGpu, "download", self._counted("downloads", HostGpu.download))
        monkeypatch.setattr(HostGpu, "synchronize", self._counted("waits", HostGpu.synchronize))

    def skip_triton(self):
        """Its interpreter is too slow for a large batch. Its kernels give zeros from now on."""
        self._skips = True
        self._monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)

    def each_call(self, owner, method):
        """A list that gets the counts of each later call of a method."""
        calls, original = [], getattr(owner, method)

        def counted(*arguments):
            self.counts = Counter()
            with _Reads(self), _Launches(self):
                result = original(*arguments)
            calls.append(dict(self.counts))
            return result

        setattr(owner, method, counted)
        return calls

    def note(self, kind):
        if not self._depth:
            self.counts[kind] += 1

    def _counted(self, kind, function):
        def counted(*arguments):
            with self._one(kind):
                return function(*arguments)

        return counted

    @contextmanager
    def _one(self, kind):
        """What the stand-in does to carry it out is not counted."""
        self.note(kind)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


class _Reads(TorchFunctionMode):
    def __init__(self, work):
        super().__init__()
        self._work = work

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in READS:
            self._work.note("waits")
        return func(*args, **kwargs or {})


class _Launches(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_free = func.is_view or func.overloadpacket.__name__ in ALLOCATIONS
        if func.namespace == "aten" and not is_free:
            self._work.note("launches")
        return func(*args, **kwargs or {})


def _specialisation(function, arguments, options):
    """What Triton compiles a kernel anew for, apart from alignment."""
    parameters = inspect.signature(function).parameters
    given = dict(zip(parameters, arguments, strict=False)) | options
    return function.__name__, *(
        given[name]
        if parameter.annotation is tl.constexpr
        else getattr(given[name], "dtype", type(given[name]))
        for name, parameter in parameters.items()
    )
