"""Records each computation that JAX lowers, compiles and first runs.

Later calls take JAX's C++ fast path and cost nothing. Only the modes that look at each run turn that path off.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import itertools
import json
import sys
import time
import weakref
from typing import Any, Callable, Iterable, Sequence

import jax
import numpy as np

from ..frames import unseen_in_tracebacks
from ..journal import KEPT_FILES, Journal, Stop, Template
from ..layout import OF_CALL_AROUND, cuda_libraries
from ..locations import PROBE, format_line, frames_of, is_own, user_line
from ..marks import is_from_a_call
from ..memory import describe_when_short
from ..patching import patch
from ..samples import samples_for
from . import settings
from .around import jit_options
from .compare import CpuComparison
from .equations import Culprit
from .graphs import Encoder, Graph, describe_array
from .memory import describe_memory
from .miscompiled import CompilerWatch
from .nonfinite import NonFiniteWatch
from .public import is_of_jax_itself, note_call
from .sampling import Run, Sampler
from .timing import Timer
from .tracebacks import read_lineage, read_traceback

_MAX_EXECUTABLES = 4096
_MOST_OPERANDS = 8
_PRINTS = ("__format__", "__repr__", "__str__", "__reduce__")
_READS = (*_PRINTS, "__array__", "__float__", "item", "tolist")
_signature = functools.lru_cache(inspect.signature)


class Tracer:
    """Holds the replacements for JAX's private functions."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.non_finite = NonFiniteWatch(journal, self._record_culprit) if journal.options.get("nan") else None
        self._on_cpu = CpuComparison(journal) if journal.options.get("compare") else None
        self._evaluates_graphs = any(map(journal.options.get, ("nan", "compare", "eager", "slow", "samples")))
        samples = samples_for(journal)
        self._sampler = Sampler(samples, self._record_culprit, self._record_with_values) if samples else None
        self._timer = Timer(journal, self._record_run) if journal.options.get("slow") else None
        self._keys = itertools.count(1)
        self._kept = 0
        self._lowered: weakref.WeakKeyDictionary[Any, Graph | None] = weakref.WeakKeyDictionary()
        compares_eager = journal.options.get("eager")
        self._compiler = CompilerWatch(journal, self._lowered, self._record_failing) if compares_eager else None
        self._stops_at: Any = None  # an executor whose next call is to raise `Stop`
        self._executables: dict[int, Graph] = {}
        self._device: str | None = None
        self._gpu: Any = None
        journal.environment.update(jax=jax.__version__, jaxlib=importlib.import_module("jaxlib.version").__version__)

    def device(self) -> str:
        """Return where Programs are to put their tensors. They reach another maker's device as JAX's default one."""
        if self._device is None:
            first = jax.local_devices()[0]
            is_nvidia = first.platform == "gpu" and "rocm" not in first.client.platform_version.lower()
            self._device = "cuda" if is_nvidia else "cpu"
            if is_nvidia:
                self._note_cudnn()
                self._follow([first])
            elif first.platform != "cpu":
                self.journal.environment["accelerator"] = first.device_kind
                self.journal.describe_process()
        return self._device

    def _note_cudnn(self) -> None:
        with contextlib.suppress(AttributeError, RuntimeError):
            versions = importlib.import_module("jax._src.lib").cuda_versions
            # Asking a library that is not loaded yet would load it, and a broken one ends the process.
            is_loaded = any("libcudnn_" in path for path in cuda_libraries())
            number = versions.cudnn_get_version() if is_loaded else versions.cudnn_build_version()
            major, rest = divmod(number, 10000 if number >= 10000 else 1000)
            self.journal.environment["cudnn"] = f"{major}.{rest // 100}.{rest % 100}"

    def _follow(self, devices: Iterable[Any] | None) -> None:
        """Note the GPU of a computation that is about to be compiled or run."""
        gpus = [device for device in devices or () if device.platform == "gpu"] if self._device == "cuda" else []
        gpu = next((gpu for gpu in gpus if getattr(gpu, "local_hardware_id", None) is not None), None)
        if gpu is not None:
            self._gpu = gpu
            self.journal.use_gpu(gpu.local_hardware_id, gpu.device_kind)

    def note_peak(self, *_: object) -> None:
        if self._gpu is not None:
            self.journal.note_peak((self._gpu.memory_stats() or {}).get("peak_bytes_in_use", 0))

    def graph(self, content: dict[str, Any], jaxpr: Any = None) -> Graph:
        device = "cpu"
        with contextlib.suppress(Exception):  # a back end that cannot start is the script's own failure
            device = self.device()
        return Graph(
            f"jax{next(self._keys)}",
            {**content, "device": device},
            jaxpr if self._evaluates_graphs else None,
        )

    def begin(self, graph: Graph, phase: str, frame: Any = None) -> tuple[int, Template]:
        if self._kept - graph.kept_at > KEPT_FILES["graph"] // 2:  # newer graphs are about to push it out
            self._kept = graph.kept_at = self._kept + 1
            self.journal.keep("graph", graph.key, graph.text)
        if phase not in graph.templates:
            graph.templates[phase] = Template(
                {
                    "framework": "jax",
                    "target": "jax.jit",
                    "args": [],
                    "graph": graph.key,
                    "phase": phase,
                    "location": format_line(user_line(frame or sys._getframe())),
                    "settings": settings.changed(),
                }
            )
        return self.journal.begin(graph.templates[phase]), graph.templates[phase]

    def _record_run(self, content: dict[str, Any]) -> int:
        """Write a finished run of the graph to the journal, and return its serial."""
        serial, template = self.begin(self.graph(content), "run")
        self.journal.end(serial, template)
        return serial

    def watch(self, graph: Graph | None, phase: str, work: Callable[[], Any]) -> Any:
        begun = None
        with self.journal.guarded():
            begun = self.begin(graph, phase) if graph else None
        try:
            result = work()
        except Exception as error:
            with self.journal.guarded():
                if begun:
                    self.journal.raised(begun[0], error)
            raise
        with self.journal.guarded():
            if begun:
                self.journal.end(*begun)
        return result

    def lower(self, original: Any, jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
        if self._sampler is not None and self._sampler.is_busy:  # our own equations would push the script's out
            return original(jaxpr, *args, **kwargs)
        graph = None
        with self.journal.guarded():
            encoder = Encoder()
            content: dict[str, Any] = {"jaxprs": [encoder.value(jaxpr)["jaxpr"]], "signatures": encoder.signatures}
            content["calls"] = encoder.calls
            content["is_users"] = not is_of_jax_itself(sys._getframe())
            arguments = _signature(original).bind(jaxpr, *args, **kwargs).arguments
            graph = self.graph({**content, **jit_options(arguments)}, jaxpr)
        computation = self.watch(graph, "lower", lambda: original(jaxpr, *args, **kwargs))
        with self.journal.guarded():
            self._lowered[computation] = graph
            self._follow(getattr(computation, "_device_list", None))
        return computation

    def compile(self, original: Any, computation: Any, *args: Any, **kwargs: Any) -> Any:
        is_cached = getattr(computation, "_executable", None) is not None
        graph = None if is_cached else self._lowered.get(computation)
        executable = self.watch(graph, "compile", lambda: original(computation, *args, **kwargs))
        with self.journal.guarded():
            if graph is not None:
                self._executables[id(executable.xla_executable)] = graph
            if len(self._executables) > _MAX_EXECUTABLES:
                del self._executables[next(iter(self._executables))]
        return executable

    def execute(self, original: Any, executor: Any, *args: Any) -> Any:
        """Run a computation. One that used up donated arguments returns even if the run is to stop.

        Otherwise the script would have neither its old state nor its new one. It is stopped at the next such call.
        """
        if executor is self._stops_at:
            self._stops_at = None
            raise Stop(1)
        results = []

        def run() -> Any:
            results.append(original(executor, *args))
            return results[0]

        try:
            return self._watch_run(run, executor, args, functools.partial(original, executor))
        except Stop:
            if not results or not any(isinstance(arg, jax.Array) and arg.is_deleted() for arg in args):
                raise
        self._stops_at = executor
        return results[0]

    def _sampled_run(
        self, sampler: Sampler, graph: Graph, run: Callable[[], Any], args: Sequence[Any], execute: Callable[..., Any]
    ) -> Any:
        kept = None
        with self.journal.guarded():
            if sampler.wants(graph):  # a donated buffer is gone after the call
                kept = [arg if describe_array(arg) is None else np.array(arg) for arg in args]
        results = self.watch(graph, "run", run)
        if kept is not None:
            sampler.look(Run(graph, kept, results, functools.partial(execute, *kept)))
        sampler.ran(graph)
        return results

    def _watch_run(
        self, run: Callable[[], Any], executor: Any, args: Sequence[Any], execute: Callable[..., Any]
    ) -> Any:
        graph = self._executables.get(id(getattr(executor, "xla_executable", None)))
        if self._sampler is not None and graph is not None:
            return self._sampled_run(self._sampler, graph, run, args, execute)
        watch = self.non_finite if self.non_finite and not self.non_finite.is_busy else None
        is_compared = graph is not None and self._is_compared(graph)
        kept = watch.before(graph, args) if watch and graph else None
        with self.journal.guarded():
            self._follow(getattr(executor, "_local_devices", None))
            if is_compared or (
                self._timer and graph and self._timer.wants_arguments(graph)
            ):  # a donated buffer is gone after the call
                kept = [arg if describe_array(arg) is None else np.array(arg) for arg in args]
        waits = self.journal.options.get("sync") or self._timer is not None
        wait, started = jax.block_until_ready if waits else lambda results: results, time.perf_counter()
        is_own_work = self.non_finite is not None and watch is None
        results = self.watch(None if is_own_work else graph, "run", lambda: wait(run()))
        if self._timer is not None and graph is not None:
            self._timer.ran(graph, time.perf_counter() - started, kept)
            return results
        if kept is None or graph is None:
            return results
        if watch is not None:
            watch.after(graph, args, kept, results)
            return results
        with self.journal.guarded():
            (self._compiler.compare if self._compiler else self._compare_with_cpu)(graph, kept, results)
        return results

    def _is_compared(self, graph: Graph) -> bool:
        return self._on_cpu is not None or (self._compiler is not None and self._compiler.is_due(graph))

    def _keep_values(self, serial: int, values: Sequence[Any], first: int = 0) -> None:
        for index, value in enumerate(values, first):
            if describe_array(value) is not None or isinstance(value, (int, float)):
                array = np.asarray(value)
                plain = array.astype(np.float32) if array.dtype.kind not in "biuc" and array.itemsize < 4 else array
                self.journal.keep_values(f"{serial}.{index}", plain.dtype.name, plain.shape, plain.tobytes())

    def _record_failing(self, graph: Graph, arguments: Sequence[Any]) -> int:
        """Write a run to the journal as one that has not ended well, with the values of its arguments."""
        serial, _ = self.begin(graph, "run")
        self._keep_values(serial, arguments)
        return serial

    def _record_with_values(self, graph: Graph, arguments: Sequence[Any]) -> int:
        """Write a computation to the journal as an event that is never forgotten, with the values of its arguments."""
        serial = self._record_run(json.loads(graph.text))
        self._keep_values(serial, arguments)
        return serial

    def _record_culprit(self, culprit: Culprit) -> int:
        """Write an equation to the journal, with the values of its operands and of the public call around it."""
        serial = self._record_failing(self.graph(culprit.graph()), list(map(np.asarray, culprit.operands)))
        self._keep_values(serial, culprit.call_operands[:_MOST_OPERANDS], OF_CALL_AROUND)
        return serial

    def _compare_with_cpu(self, graph: Graph, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        find, self._on_cpu = self._on_cpu, None  # it runs computations of its own
        try:
            culprit = find(graph, arguments) if find else None
        finally:
            self._on_cpu = find
        if culprit is not None:
            self.journal.stop_run("mismatch", self._record_culprit(culprit), culprit.message, check=culprit.check)

    def read(self, original: Any, array: Any, *args: Any, **kwargs: Any) -> Any:
        """The script takes an array's values to the host."""
        if self.non_finite is not None:
            self.non_finite.take_read(array, is_printed=original.__name__ in _PRINTS)
        return original(array, *args, **kwargs)

    def note_error(self, error: BaseException, traceback: Any = None) -> None:
        """Record an error that no hook saw: one raised while tracing, differentiating or checking shapes."""
        traceback = traceback or error.__traceback__
        is_copy = "StackTrace" in type(error).__name__  # a cause that JAX made up, with frames that never ran
        content = None if is_copy or is_from_a_call(error) else read_traceback(traceback)
        if content is not None and any(content[part] for part in ("jaxprs", "call", "loop", "shard_map")):
            users = [frame for frame, _ in frames_of(traceback) if is_own(frame.f_code.co_filename)]
            serial, _ = self.begin(self.graph(content), "trace", users[-1] if users else None)
            lineage = []
            with self.journal.guarded():
                lineage = read_lineage(traceback)
            self.journal.raised(serial, error, lineage=lineage)

    def source_info(self, original: Any) -> Any:
        """JAX asks where it is, for an equation that it traces."""
        info = original()
        try:  # not `guarded`, which costs more than all the rest
            note_call(info.traceback, sys._getframe())
        except Exception:
            self.journal.log_fault()
        return info

    def filter_traceback(self, original: Any, traceback: Any) -> Any:
        """JAX is about to remove its own frames, which are the ones that we need."""
        with self.journal.guarded():
            error = sys.exc_info()[1]
            if error is not None and error.__traceback__ is traceback:
                self.note_error(error, traceback)
        return original(traceback)


def _hook(journal: Journal, module: str, path: str, replacement: Callable[..., Any]) -> None:
    *parents, name = path.split(".")
    try:
        owner = functools.reduce(getattr, parents, importlib.import_module(f"jax._src.{module}"))
        original = getattr(owner, name)
    except (ImportError, AttributeError):
        journal.log_fault(f"jax {jax.__version__} has no {module}.{path}, so some failures will not be recorded.")
        return
    hooked = functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))
    patch(owner, name, unseen_in_tracebacks(hooked))


def install(journal: Journal) -> None:
    tracer = Tracer(journal)
    for module in ("source_info_util", "traceback_util"):  # or JAX would take our frames for the user's
        with journal.guarded():
            importlib.import_module(f"jax._src.{module}").register_exclusion(PROBE)
    _hook(journal, "interpreters.pxla", "lower_sharding_computation", tracer.lower)
    _hook(journal, "interpreters.pxla", "MeshComputation.compile", tracer.compile)
    _hook(journal, "interpreters.pxla", "ExecuteReplicated.__call__", tracer.execute)
    _hook(journal, "source_info_util", "current", tracer.source_info)
    _hook(journal, "traceback_util", "filter_traceback", tracer.filter_traceback)
    if any(
        journal.options.get(mode) for mode in ("sync", "match", "nan", "compare", "eager", "slow", "hang", "samples")
    ):
        _hook(journal, "pjit", "_get_fastpath_data", lambda *_, **__: None)
    for name in _READS if tracer.non_finite else ():
        _hook(journal, "array", f"ArrayImpl.{name}", tracer.read)
    journal.on_error += [tracer.note_error, tracer.note_peak]
    describe_when_short(journal, describe_memory)
