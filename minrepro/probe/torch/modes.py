"""The two modes through which torch shows its calls.

The function mode is always on. The dispatch mode makes torch choose other kernels and hold more memory, so it is on
only where the user has asked for something that needs it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, Iterator, Sequence

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..frames import hide_probe
from .calls import CallTracer
from .hiding import from_its_caller

_C = torch._C
_is_compiling = torch.compiler.is_compiling
_Tensor = _C.TensorBase
_GRADIENT = _Tensor.grad.__get__
_ATTRIBUTES = (
    "shape",
    "dtype",
    "device",
    "layout",
    "ndim",
    "requires_grad",
    "grad_fn",
    "is_leaf",
    "is_cuda",
    "is_sparse",
)
_METHODS = ("dim", "size", "numel", "stride", "is_floating_point", "is_complex", "is_contiguous")
_SILENT = frozenset(
    (
        _Tensor.grad.__set__,
        torch.is_complex,
        *(getattr(_Tensor, name).__get__ for name in _ATTRIBUTES),
        *(getattr(_Tensor, name) for name in _METHODS),
    )
)


def _is_silent(function: Any, args: Sequence[Any]) -> bool:
    """Return whether this is a question that is never recorded and never warns. They are most of a step's calls."""
    if type(function).__hash__ is None:
        return False
    return function in _SILENT or (function == _GRADIENT and args[0].is_leaf)


class PublicCalls(TorchFunctionMode):
    """Sees the calls that a person would write."""

    is_minrepros = True

    def __init__(self, tracer: CallTracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_compiling():
            return function(*args, **kwargs)
        try:
            if _is_silent(function, args):
                return function(*args, **kwargs)
            work = from_its_caller(sys._getframe().f_back, function, args, kwargs)
            callee = self.tracer.callee(function)
            if callee is not None:
                return self.tracer.public_call(work, function, callee, types, args, kwargs)
            result = work()
            if self.tracer.on_query is not None:
                self.tracer.on_query(function, args)
            return result
        except BaseException as error:
            hide_probe(error)
            raise

    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        """Torch takes a mode off the stack while it handles a call. This puts it back, to see the calls inside."""
        _C._push_on_torch_function_stack(self)
        try:
            yield
        finally:
            _C._pop_torch_function_stack()


class AtenOps(TorchDispatchMode):
    """Sees the ops below autograd."""

    supports_higher_order_operators = True

    def __init__(self, tracer: CallTracer) -> None:
        super().__init__()
        self.tracer = tracer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would silently run eagerly

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's own wrapper imports dynamo, which takes a second; `never_compile` does its job

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        callee = None if _is_compiling() else self.tracer.callee(function)
        work = functools.partial(function, *args, **kwargs)
        try:
            return work() if callee is None else self.tracer.run(work, function, callee, args, kwargs, aten=True)
        except BaseException as error:
            hide_probe(error)
            raise

    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        """It is pushed and not entered: entering sets process-wide flags that turn other features off."""
        _C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            _C._pop_torch_dispatch_stack(None)

    def without(self, work: Callable[[], Any]) -> Any:
        """Under a public call, composite ops must choose the kernels that they always do."""
        if _C._len_torch_dispatch_stack() != 1 or _C._get_dispatch_stack_at(0) is not self:
            return work()
        _C._pop_torch_dispatch_stack(None)
        try:
            return work()
        finally:
            _C._push_on_torch_dispatch_stack(self)
