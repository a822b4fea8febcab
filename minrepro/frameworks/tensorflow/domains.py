"""What TensorFlow's documentation allows. Its kernels reject an attribute before they look at any operand."""

from __future__ import annotations

import re
from collections.abc import Iterator

from minrepro.frameworks.call_view import CallView
from minrepro.frameworks.domains import Departure, positive, ranks
from minrepro.frameworks.tensorflow.rules import CONVOLUTIONS, ConvolutionView
from minrepro.model.program import Program

_ON_IMAGES = re.compile(r"conv[23]d|^(max|avg)_?pool|fusedbatchnorm", re.IGNORECASE)
_IMAGES = ("input", "filter", "out_backprop", "value", "orig_input", "orig_output", "grad", "x", "y_backprop")


def departures(view: CallView) -> Iterator[Departure]:
    name = view.call.name
    if _ON_IMAGES.search(name):
        yield from ranks(view, 5 if "3d" in name.lower() else 4, *_IMAGES)
        yield from positive(view, "strides", "dilations", "ksize")
    if view.call.target in CONVOLUTIONS and not ConvolutionView(view.program, view.index).has_agreeing_operands():
        yield Departure("the shapes of its operands do not belong to one convolution")


def with_plain_values(view: CallView) -> Program:
    return view.program
