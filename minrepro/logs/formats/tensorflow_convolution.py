"""TensorFlow's node definitions, the messages beside them that give shapes, and its autotuner's parameters."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.building import Direction
from minrepro.logs.convolution import ConvolutionFacts
from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation
from minrepro.logs.tensorflow_nodes import DTYPES
from minrepro.model.strides import Shape
from minrepro.ops.windows import paired

_OP = r"(_FusedConv2D|Conv[23]D|DepthwiseConv2dNative)(BackpropInput|BackpropFilter|)(?:V2)?"
_NODE = re.compile(rf"={_OP}\[((?:[^\[\]]|\[(?:[^\[\]]|\[[^\[\]]{{0,99}}\]){{0,200}}\]){{0,600}})(\]?)")
_SHAPE = r"\[([0-9,?]{1,200})\]"
_LAUNCH = re.compile(rf"inputshape\({_SHAPE}\)(?:filtershape\({_SHAPE}\))?")
_INFERRED = re.compile(rf"\([^()]{{0,600}}\)'?withinputshapes:{_SHAPE},{_SHAPE}")
_AUTOTUNED = re.compile(
    r"batch:[0-9]{1,40}in_depths:(?:[0-9]{1,40}(?=[a-z])|[a-z_]{2,20}:){0,60}"
    r"(?:DT_(?P<dtype>[A-Z0-9]{1,20})(?=[a-z]))?(?:group_count:(?P<groups>[0-9]{1,40})(?=[a-z]))?"
    r"(?:device_identifier:.{0,300}?(?:fusion\{(?P<fusion>[^{}]{0,200})\}|version:))?"
)
_PASSES: dict[str, Direction] = {"": "forward", "BackpropInput": "input_grad", "BackpropFilter": "weight_grad"}
_ACTIVATIONS = {"Relu": "relu", "Relu6": "relu6", "Elu": "elu", "LeakyRelu": "leaky_relu"}
_NODE_REACH = 500  # from a message to the node that it is about


def _layouts(rank: int, channels_first: bool) -> tuple[str, str, str]:
    digits = "012"[:rank]
    image = f"bf{digits}" if channels_first else f"b{digits}f"
    return image, f"{digits}io", image


def _from_node(node: re.Match[str]) -> ConvolutionFacts:
    op, gradient, attributes, is_whole = node.groups()
    rank, channels_first = 3 if "3D" in op else 2, re.search(r'data_format="*NC', attributes) is not None

    def spatial(name: str, per_axis: int = 1) -> Shape | None:
        found = re.search(rf"(?<!\w){name}=\[([0-9,]*)\]", attributes)
        return integers(found[1])[(1 + channels_first) * per_axis :][: rank * per_axis] if found else None

    dtype = re.search(r"(?<!\w)T=DT_(\w+),", attributes)
    mode = re.search(r'padding="*(SAME|VALID)', attributes)
    pads = (0, 0) * rank if mode else spatial("explicit_paddings", 2)
    fused = re.search(r'fused_ops=\["*BiasAdd"*(?:,"*(\w+))?', attributes)
    return ConvolutionFacts(
        "tensorflow",
        _PASSES[gradient],
        DTYPES.get(dtype[1]) if dtype else None,
        stride=spatial("strides"),
        padding="same" if mode and mode[1] == "SAME" else paired(pads[::2], pads[1::2]) if pads else None,
        dilation=spatial("dilations") or ((1,) * rank if is_whole else None),
        bias=True if fused else None,
        activation=_ACTIVATIONS.get(fused[1]) if fused else None,
        layouts=_layouts(rank, channels_first) if "data_format=" in attributes or is_whole else None,
    )


def _with_shapes(operation: ConvolutionFacts, image: str, kernel: str | None, is_depthwise: bool) -> ConvolutionFacts:
    x, w = (integers(text.replace("?", "0")) for text in (image, kernel or ""))
    if len(x) not in (4, 5) or len(w) not in (0, len(x)) or not (w or operation.layouts):
        return operation
    stated = operation.layouts is not None and operation.layouts[0].startswith("bf")

    def misfit(channels_first: bool) -> tuple[bool, bool]:
        channels = x[1 if channels_first else -1]
        return (channels % max(w[-2], 1) != 0, channels != w[-2] and operation.layouts is None) if w else (False, False)

    # A kernel prints its input after it has transposed it for cuDNN, so the filter has the last word on the order.
    channels_first = min((stated, not stated), key=misfit)
    filters = None if not w else (w[-2] * w[-1], 1, *w[:-2]) if is_depthwise else (w[-1], w[-2], *w[:-2])
    operation = operation.with_shapes(x if channels_first else (x[0], x[-1], *x[1:-1]), filters, None)
    return replace(operation, layouts=operation.layouts or _layouts(len(x) - 2, channels_first))


def _from_autotuner(found: re.Match[str]) -> ConvolutionFacts:
    """Read a `ConvParametersProto`. It repeats a field for each axis, and does not name the pass."""
    given: dict[str, Shape] = {}
    for name, number in re.findall(r"([a-z_]+):([0-9]+)", found[0].partition("device_identifier")[0]):
        given[name] = given.get(name, ()) + integers(number)
    # The last list of a paste that is cut off may lack axes.
    given = given if found["dtype"] else {name: given[name] for name in list(given)[:-1]}
    batch, inputs, outputs = (given.get(name, (None,))[0] for name in ("batch", "in_depths", "out_depths"))
    rank, fusion = len(given.get("in", ())), found["fusion"]
    pads = given.get("padding", ())
    activation = re.search(r"activation_mode:k(Relu6|Relu|Elu|LeakyRelu)", fusion or "")
    return ConvolutionFacts(
        "tensorflow",
        None if fusion is None else "forward",
        DTYPES.get(found["dtype"]),
        batch,
        inputs,
        outputs,
        input_size=given.get("in"),
        kernel=given.get("filter", ())[:rank] or None,  # 2D kernels add their depth
        stride=given.get("stride"),
        # Some 3D kernels give the sum of both sides, and others one side.
        padding=paired(pads, pads) if rank == 2 or not any(pads) else None,
        dilation=given.get("dilation"),
        groups=integers(found["groups"])[0] if found["groups"] else None,
        bias=None if fusion is None else True,
        activation=_ACTIVATIONS[activation[1]] if activation else None,
        layouts=_layouts(rank, given.get("data_format") == (1,)) if rank in (2, 3) else None,
    )


def _facts(packed: str) -> Iterator[ConvolutionFacts]:
    yield from (_from_autotuner(found) for found in _AUTOTUNED.finditer(packed) if "in:" in found[0])
    explained = set()
    launches = list(_LAUNCH.finditer(packed))
    for launch, end in zip(launches, [*(following.start() for following in launches[1:]), len(packed)]):
        before = packed[max(launch.start() - 60, 0) : launch.start()]
        node = _NODE.search(packed, launch.end(), min(end, launch.end() + 4 * _NODE_REACH))
        if node and node.start() - launch.end() < _NODE_REACH:
            explained.add(node.start())
            yield _with_shapes(_from_node(node), launch[1], launch[2], "Depthwise" in node[1])
        elif launch[2]:
            gradient = (
                "BackpropInput"
                if "BackwardData" in before
                else ("BackpropFilter" if "BackwardFilter" in before else "")
            )
            direction = _PASSES[gradient] if "launchfailure" in before else None
            yield _with_shapes(ConvolutionFacts("tensorflow", direction), launch[1], launch[2], is_depthwise=False)
    for node in _NODE.finditer(packed):
        if node.start() not in explained:
            shapes = None if node[2] else _INFERRED.match(packed, node.end())
            operation = _from_node(node)
            yield _with_shapes(operation, shapes[1], shapes[2], "Depthwise" in node[1]) if shapes else operation


def read(packed: str) -> Iterator[Operation]:
    return (facts.operation() for facts in dict.fromkeys(_facts(packed)))
