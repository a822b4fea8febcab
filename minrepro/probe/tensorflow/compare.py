"""--compare cpu: runs the heavy ops again on the CPU. Those of a function are seen in a replay of its first calls."""

from __future__ import annotations

import re
from typing import Any, Callable, Sequence

import tensorflow as tf

from .. import arrays
from .functions import FunctionCall
from .recorder import Begun, Recorder, Rerun

_COMPARED = re.compile(r"Conv|MatMul|Einsum|Pool|BatchNorm|Softmax|Resize|FFT|^(Sum|Mean|Cumsum)$")
_CHECKS_PER_CALL = 2


class CpuComparison:
    """Runs the first calls of each heavy op again on the CPU."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def before_gradient(self, targets: Sequence[Any]) -> None:
        """Gradient ops are compared like any other."""

    def after_function(
        self, begun: Begun, call: FunctionCall, outputs: Sequence[Any], replay: Callable[[], list[Any]]
    ) -> None:
        if begun.device != "cpu" and begun.template.successes <= _CHECKS_PER_CALL:
            replay()

    def after(self, begun: Begun, op: str, result: Any, rerun: Rerun) -> None:
        got = tf.nest.flatten(result)[0]
        if begun.device == "cpu" or not _COMPARED.search(op) or not (arrays.is_float(got) or got.dtype.is_integer):
            return
        if begun.template.successes > _CHECKS_PER_CALL:
            return

        def on_cpu(values: Sequence[Any]) -> Any:
            with tf.device("/CPU:0"):
                copies = {id(old): tf.constant(new) for old, new in zip(begun.operands, values)}
                return tf.nest.flatten(rerun(lambda item: copies.get(id(item), item)))[0]

        operands = [tf.convert_to_tensor(operand).numpy() for operand in begun.operands]
        try:
            finding = arrays.mismatch_finding(op, operands, got, on_cpu(operands), on_cpu)
        except Exception:  # the CPU has no such kernel, as for most ops in NCHW
            self._recorder.journal.note_unexamined(f"{op} has no kernel for the CPU in this form")
            return
        if finding is not None:
            self._recorder.keep_values(begun)
            self._recorder.journal.stop_run("mismatch", begun.serial, finding[0], check=finding[1])
