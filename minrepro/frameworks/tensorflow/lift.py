"""Restates raw ops as the public calls that a person would write.

Positional arguments keep their raw names, which the script never shows, so one rule serves both spellings.
"""

from __future__ import annotations

from dataclasses import replace

from minrepro.frameworks.tensorflow.calls import RAW
from minrepro.model.program import Arg, Call, Program

_CONVOLVE = "input filter strides padding"
_TRANSPOSE = "out_backprop filter input_sizes strides padding"
_POOL = "ksize strides padding"
# Raw op -> the public function, its positional arguments, and the keywords that mean the same in both.
_PUBLIC = {
    "Conv2D": ("nn.conv2d", _CONVOLVE, "data_format dilations"),
    "Conv3D": ("nn.conv3d", _CONVOLVE, "data_format dilations"),
    "DepthwiseConv2dNative": ("nn.depthwise_conv2d", _CONVOLVE, "data_format"),
    "Conv2DBackpropInput": ("nn.conv2d_transpose", _TRANSPOSE, "data_format dilations"),
    "Conv3DBackpropInputV2": ("nn.conv3d_transpose", _TRANSPOSE, "data_format dilations"),
    "MaxPool": ("nn.max_pool2d", f"input {_POOL}", "data_format"),
    "MaxPool3D": ("nn.max_pool3d", f"input {_POOL}", "data_format"),
    "AvgPool": ("nn.avg_pool2d", f"value {_POOL}", "data_format"),
    "AvgPool3D": ("nn.avg_pool3d", f"input {_POOL}", "data_format"),
    "BiasAdd": ("nn.bias_add", "value bias", "data_format"),
    "LeakyRelu": ("nn.leaky_relu", "features", "alpha"),
    **{op: (f"nn.{op.lower()}", "features", "") for op in ("Relu", "Relu6", "Elu", "Selu")},
    "Softmax": ("nn.softmax", "logits", ""),
    "LogSoftmax": ("nn.log_softmax", "logits", ""),
    "MatMul": ("matmul", "a b", "transpose_a transpose_b"),
    "BatchMatMulV2": ("matmul", "x y", ""),
    "Reshape": ("reshape", "tensor shape", ""),
    "Transpose": ("transpose", "x perm", ""),
    "ConcatV2": ("concat", "values axis", ""),
    "Cast": ("cast", "x DstT", ""),
    "AddV2": ("add", "x y", ""),
    "Sub": ("subtract", "x y", ""),
    "Mul": ("multiply", "x y", ""),
    **{op: (op.lower(), "x", "") for op in ("Sigmoid", "Tanh", "Exp", "Sqrt", "Square")},
}
PUBLIC_TARGETS = frozenset(f"tf.{name}" for name, _, _ in _PUBLIC.values())


def public_target(op: str) -> str:
    return f"tf.{_PUBLIC[op][0]}" if op in _PUBLIC else RAW + op


def _public(call: Call) -> Call:
    if call.name not in _PUBLIC:
        return call
    _, positional, keywords = (names.split() for names in _PUBLIC[call.name])
    given = {arg.name for arg in call.args}
    if not set(positional) <= given <= {*positional, *keywords}:
        return call
    args = (*(Arg(name, call.get(name)) for name in positional), *(arg for arg in call.args if arg.name in keywords))
    return replace(call, target=public_target(call.name), args=args)


def public(program: Program) -> Program:
    return replace(program, calls=tuple(map(_public, program.calls)))
