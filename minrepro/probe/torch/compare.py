"""--compare cpu: finds a call whose result or gradient differs from the CPU's by more than rounding explains.

The reference is the same public call in float32 or better on the CPU. A difference counts only if it is large for
the dtype, and also far larger than what rounding the inputs does to the reference: a sum that cancels, or a tie in a
maximum, is sensitive on any device.
"""

from __future__ import annotations

import re
from typing import Any, Callable, Sequence

import torch

from .calls import ThreadState
from .recorder import Callee, Recorder
from .tensors import tensors_in

_CHECKS_PER_CALL = 2
_SKIPPED = re.compile(
    r"rand|dropout|normal|bernoulli|multinomial|uniform|rrelu|gumbel|empty|foreach|fused|_amp_|init\.|sort|topk"
    r"|linalg\.(svd|eig|qr)|\.(to|cpu|cuda|type|copy_|detach|item|requires_grad_|set_|as_strided|__setitem__)$"
)
_RANDOM_ARGUMENTS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10, "lstm": 5, "gru": 5}
_SENSITIVITY_MARGIN = 8


def _tolerance(tensors: Sequence[Any]) -> float:
    """Return the allowed ratio of the error's norm to the reference's. Float32 leaves room for TF32."""
    return 0.1 if any(tensor.element_size() < 4 for tensor in tensors if tensor.is_floating_point()) else 0.02


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, change) for item in value)
    if isinstance(value, dict):
        return {name: _mapped(item, change) for name, item in value.items()}
    return value


def _floats(value: Any) -> list[Any]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def _distance(got: Sequence[Any], want: Sequence[Any]) -> list[float]:
    distances = []
    for a, b in zip(got, want):
        a, b = a.detach().cpu().double(), b.detach().cpu().double()
        known = a.isfinite() & b.isfinite()
        distances.append(float((a - b)[known].norm() / (b[known].norm() + 1e-30)))
    return distances


def _has_other_infinities(got: Sequence[Any], want: Sequence[Any]) -> bool:
    """An infinity that only a short dtype reaches is an overflow, and belongs to --nan."""
    for a, b in zip(got, want):
        a, b = a.detach().cpu(), b.detach().cpu()
        if (a.isfinite() & b.isinf()).any() or (a.element_size() >= 4 and (a.isinf() & b.isfinite()).any()):
            return True
    return False


def _is_random(callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    position = _RANDOM_ARGUMENTS.get(callee.target.rpartition(".")[2])
    return bool(kwargs.get("dropout_p") or (position is not None and len(args) > position and args[position]))


class CpuComparison:
    """Runs the first few of each distinct call, and its gradient, again on the CPU."""

    def __init__(self, recorder: Recorder, thread: ThreadState, device: str = "cuda") -> None:
        self._recorder = recorder
        self._thread = thread
        self._device = device
        self._checked: dict[Any, int] = {}

    def _is_due(self, key: Any) -> bool:
        self._checked[key] = self._checked.get(key, 0) + 1
        return self._checked[key] <= _CHECKS_PER_CALL

    def before(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any], aten: bool) -> Any:
        operands = tensors_in([*args, *kwargs.values()])
        is_plain = all(type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout is torch.strided for t in operands)
        if aten or callee.is_backward or not is_plain or _SKIPPED.search(callee.target):
            return None
        if not any(t.device.type == self._device for t in _floats(operands)) or _is_random(callee, args, kwargs):
            return None
        key = (callee.target, *((t.shape, t.stride(), t.dtype, t.requires_grad) for t in operands))
        key += tuple(repr(value) for value in (*args, *kwargs.values()) if isinstance(value, (int, str)))
        if self._checked.get(key, 0) >= 8 * _CHECKS_PER_CALL:  # later ones may still bring a new gradient layout
            return None
        copies = _mapped((list(args), kwargs), lambda t: t.detach().clone().requires_grad_(t.requires_grad))
        return key, copies

    def after(self, state: Any, serial: int, callee: Callee, call: Any, result: Any, aten: bool) -> None:
        outputs = _floats(result)
        if state is None or not outputs:
            return
        key, (args, kwargs) = state
        autocast = torch.is_autocast_enabled(self._device), torch.get_autocast_dtype(self._device)
        if self._is_due(key):
            self._judge(serial, callee, (call[0], args, kwargs), outputs, None)

        def on_gradient(gradient: Any) -> None:
            was_busy, self._thread.busy = self._thread.busy, True
            with self._recorder.journal.guarded():
                if gradient is not None and self._is_due((key, gradient.stride())):
                    with torch.autocast(self._device, autocast[1], enabled=autocast[0]):
                        got = self._evaluate((call[0], args, kwargs), gradient, lambda tensor: tensor.clone())
                    self._judge(serial, callee, (call[0], args, kwargs), got, gradient)
            self._thread.busy = was_busy

        if outputs[0].grad_fn is not None and not outputs[0]._is_view():
            outputs[0].register_hook(on_gradient)

    @staticmethod
    def _evaluate(call: Any, gradient: Any, convert: Callable[[Any], Any]) -> list[Any]:
        """Return the call's results, or with `gradient` the gradients of its operands."""
        function, args, kwargs = call
        leaves = []

        def operand(tensor: Any) -> Any:
            copy = convert(tensor.detach())
            if gradient is None or not tensor.requires_grad:
                return copy
            leaves.append(copy.requires_grad_())
            return copy.clone()

        with torch.enable_grad():
            outputs = _floats(function(*_mapped(args, operand), **_mapped(kwargs, operand)))
            if gradient is None:
                return outputs
            found = torch.autograd.grad(outputs[0], leaves, gradient.to(outputs[0]), allow_unused=True)
        return [torch.zeros(()) if item is None else item for item in found]

    def _judge(self, serial: int, callee: Callee, call: Any, got: list[Any], gradient: Any) -> None:
        operands = tensors_in([*call[1], *call[2].values()])
        tolerance = _tolerance([*operands, *got, *tensors_in(gradient)])
        noise = torch.Generator().manual_seed(0)

        def precise(tensor: Any) -> Any:
            is_short = tensor.is_floating_point() and tensor.element_size() < 4
            return tensor.to("cpu", torch.float32 if is_short else tensor.dtype, copy=True)

        def rounded(tensor: Any) -> Any:
            tensor = precise(tensor)
            return (
                tensor * (1 + tolerance / 20 * torch.randn(tensor.shape, generator=noise))
                if tensor.is_floating_point()
                else tensor
            )

        try:
            want = self._evaluate(call, gradient, precise)
        except (RuntimeError, NotImplementedError):  # the CPU has no such kernel
            return
        errors, has_other_infinities = _distance(got, want), _has_other_infinities(got, want)
        if max(errors, default=0) <= tolerance and not has_other_infinities:
            return
        nearby = self._evaluate(call, None if gradient is None else rounded(gradient), rounded)
        sensitivity = _distance(nearby, want)
        # Underflow in a short dtype wipes out a tiny result on any device.
        lost = _distance(
            [b.to(a.dtype if a.element_size() < 4 else _narrowest(got, gradient)) for a, b in zip(got, want)], want
        )
        wrong = [e for e, a, b in zip(errors, sensitivity, lost) if e > max(tolerance, _SENSITIVITY_MARGIN * max(a, b))]
        check: dict[str, Any]
        if has_other_infinities and not _has_other_infinities(nearby, want):
            fault, check = "is infinite on one device and finite on the other", {"kind": "infinities"}
        elif wrong:
            fault = f"differs from the CPU's by {max(wrong):.0%} of its norm"
            check = {"kind": "cpu", "tolerance": tolerance}
        else:
            return
        self._recorder.keep_values(serial, operands)
        message = f"The {'result' if gradient is None else 'gradient'} of {callee.target} {fault}"
        layout = None if gradient is None else {"strides": list(gradient.stride())}
        self._recorder.journal.stop_run("mismatch", serial, message, check=check, gradient=layout)


def _narrowest(got: Sequence[Any], gradient: Any) -> Any:
    return min((*got, *tensors_in(gradient)), key=lambda tensor: tensor.element_size()).dtype
