"""Each binding reads back the op that it has built, and can change it into any other of its sizes."""

import random
from dataclasses import replace

import pytest

from minrepro.explain.condition.infer import space_around
from minrepro.frameworks import framework_named
from minrepro.frameworks.building import Usage
from minrepro.frameworks.call_view import CallView
from minrepro.frameworks.families import bindings_of, family_of
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program
from minrepro.model.strides import channels_last_order
from minrepro.model.tensor import Tensor
from minrepro.ops import all_families
from minrepro.ops.attention import Attention
from minrepro.ops.batch_norm import BatchNorm
from minrepro.ops.convolution import Convolution
from minrepro.ops.matmul import Matmul
from minrepro.ops.pooling import Pooling
from minrepro.ops.rnn import CELLS, Rnn
from minrepro.probe.layout import FRAMEWORKS

BINDINGS = [(framework, family) for framework in FRAMEWORKS for family in bindings_of(framework)]
each_binding = pytest.mark.parametrize(("framework", "family"), BINDINGS)


def sizes(chance, count, low=2, high=9):
    return tuple(chance.randint(low, high) for _ in range(count))


def window(chance, framework):
    rank = chance.randint(2, 3)
    kernel = sizes(chance, rank, 2, 4)
    pads = [chance.randint(0, size // 2) for size in kernel]
    return {
        "batch": chance.randint(1, 5),
        "input_size": sizes(chance, rank, 9, 20),
        "kernel": kernel,
        "stride": sizes(chance, rank, 1, 3),
        "padding": "same" if framework == "tensorflow" and chance.random() < 0.4 else tuple(zip(pads, pads)),
    }


def convolution(chance, framework):
    groups, geometry = chance.randint(1, 3), window(chance, framework)
    rank = len(geometry["kernel"])
    op = Convolution(
        **geometry,
        in_channels=groups * chance.randint(1, 4),
        out_channels=groups * chance.randint(1, 4),
        groups=groups,
        dilation=sizes(chance, rank, 1, 2),
        bias=chance.random() < 0.5,
        dtype=chance.choice(["float32", "float16"]),
    )
    if framework == "torch" and chance.random() < 0.3:
        return replace(op, output_padding=tuple(step - 1 for step in op.stride))
    if framework == "jax" and chance.random() < 0.3:
        return replace(op, input_dilation=sizes(chance, rank, 2, 3), precision="highest", out_dtype="bfloat16")
    return op


def matmul(chance, framework):
    flags = {name: chance.random() < 0.5 for name in ("transpose_a", "transpose_b", "bias")}
    op = Matmul(**dict(zip(("rows", "inner", "columns"), sizes(chance, 3))), batch=chance.choice([1, 1, 3]), **flags)
    kind = chance.choice(["plain", "plain", "int8", "float8"])
    if kind == "int8":
        return replace(op, dtype="int8", out_dtype="int32", batch=1, bias=False)
    return replace(op, dtype="float8_e4m3fn", out_dtype="bfloat16", batch=1) if kind == "float8" else op


def attention(chance, framework):
    kv_heads = chance.randint(1, 3)
    op = Attention(
        **dict(zip(("batch", "query_length", "key_length"), sizes(chance, 3))),
        heads=kv_heads * chance.randint(1, 3),
        kv_heads=kv_heads,
        head_dim=8,
        value_dim=chance.choice([None, 16]),
        bias=chance.random() < 0.5,
        causal=chance.random() < 0.5,
    )
    if framework == "jax":
        return replace(op, padded=chance.random() < 0.5, window=chance.choice([None, 3]))
    return replace(op, dropout=chance.choice([0.0, 0.25]))


def rnn(chance, framework):
    names = ("layers", "input_size", "hidden_size", "length", "batch")
    return Rnn(**dict(zip(names, sizes(chance, 5, 1))), cell=chance.choice(CELLS), bidirectional=chance.random() < 0.5)


def batch_norm(chance, framework):
    return BatchNorm(input_shape=sizes(chance, chance.randint(4, 5)), training=chance.random() < 0.5)


def pooling(chance, framework):
    geometry, reduction = window(chance, framework), chance.choice(["max", "mean"])
    dilation = sizes(chance, len(geometry["kernel"]), 1, 2 if framework != "tensorflow" else 1)
    return Pooling(**geometry, reduction=reduction, channels=3, dilation=dilation, ceil_mode=chance.random() < 0.3)


DRAWS = {
    "pool": pooling,
    "conv": convolution,
    "matmul": matmul,
    "attention": attention,
    "rnn": rnn,
    "batch_norm": batch_norm,
}


def drawn(framework, family, count=60):
    """Yields ops that the binding can spell whole, each with the view of its call."""
    binding, chance = bindings_of(framework)[family], random.Random(f"{framework} {family}")
    while count:
        op = DRAWS[family](chance, framework)
        usage = Usage()
        if family != "attention" and chance.random() < 0.5 and (rank := len(op.axes().get("input", ()))) > 3:
            usage = Usage(orders={"input": channels_last_order(rank)})
        if binding.can_build(op, usage) and not binding.not_rebuilt(op, usage):
            count -= 1
            yield op, CallView(binding.build(op, usage), 0)


def test_every_family_has_a_binding_and_is_tested():
    assert set(all_families()) == {family for _, family in BINDINGS} == set(DRAWS)


@each_binding
def test_what_is_built_reads_back_and_is_valid(framework, family):
    binding = bindings_of(framework)[family]
    for op, view in drawn(framework, family):
        assert binding.read(view) == op
        assert family_of(view.call) == family
        assert binding.violations(view) == []
        assert binding.update(view, op) == view.program


@each_binding
def test_each_dial_gives_the_op_that_it_names(framework, family):
    binding = bindings_of(framework)[family]
    for op, view in drawn(framework, family, 15):
        parameters, dials = next(binding.size_parameters(view)), next(op.dials())
        for name, size in parameters.sizes.items():
            wanted = dials.turned({**dials.sizes, name: size + 1})
            program = parameters.build({**parameters.sizes, name: size + 1})
            if program is not None and not any(wanted.violations()):
                changed = CallView(program, 0)
                assert binding.read(changed).quantities() == wanted.quantities(), name
                assert binding.violations(changed) == [], name


@each_binding
def test_every_op_can_get_a_condition_in_its_familys_names(framework, family):
    for op, view in drawn(framework, family, 15):
        alone = view.program.with_calls([view.call])
        space = space_around(alone, alone, framework_named(framework))
        assert set(space.quantities(space.start)) - set(space.choices) <= set(op.quantities())


def call_of(target, /, **arguments):
    inputs = {name: Tensor(value) for name, value in arguments.items() if isinstance(value, list)}
    inputs = {name: replace(tensor, shape=tuple(tensor.shape)) for name, tensor in inputs.items()}
    return Program(inputs, (Call(target, tuple(Arg(n, Ref(n) if n in inputs else v) for n, v in arguments.items())),))


@pytest.mark.parametrize(
    ("target", "family"),
    [
        ("torch.mm", "matmul"),
        ("torch._scaled_grouped_mm", "matmul"),
        ("addmm_backward", "matmul"),
        ("torch.nn.functional.bilinear", "bilinear"),
        ("torch.ops.aten.upsample_bilinear2d", "upsample_bilinear2d"),
        ("torch.ops.aten.cudnn_batch_norm_backward", "batch_norm"),
        ("jax.lax.convert_element_type", "convert_element_type"),
        ("tf.raw_ops.Conv2DBackpropFilter", "conv"),
    ],
)
def test_a_family_is_told_by_exact_names(target, family):
    assert family_of(Call(target)) == family


TORCH_BACKWARD = {
    "input": [1, 2, 9],
    "weight": [3, 2, 3],
    "stride": (1,),
    "padding": (0,),
    "dilation": (1,),
    "groups": 1,
}
TENSORFLOW_BACKWARD = {"input_sizes": (1, 5, 5, 2), "filter": [3, 3, 2, 4], "strides": (1, 1, 1, 1), "padding": "VALID"}
DISAGREE = "its arguments disagree about"


@pytest.mark.parametrize(
    ("framework", "program", "violation"),
    [
        ("torch", call_of("torch.ops.aten.convolution_backward", grad_output=[1, 3, 7], **TORCH_BACKWARD), None),
        ("torch", call_of("torch.ops.aten.convolution_backward", grad_output=[1, 3, 8], **TORCH_BACKWARD), f"{DISAGREE} the output's size"),
        ("tensorflow", call_of("tf.raw_ops.Conv2DBackpropInput", out_backprop=[1, 3, 3, 4], **TENSORFLOW_BACKWARD), None),
        ("tensorflow", call_of("tf.raw_ops.Conv2DBackpropInput", out_backprop=[2, 3, 3, 4], **TENSORFLOW_BACKWARD), f"{DISAGREE} the batch"),
        ("torch", call_of("torch.mm", input=[2, 3], mat2=[4, 5]), "its first operand and its second operand disagree about the inner size"),
        ("torch", call_of("torch.matmul", input=[8, 1, 2, 3], other=[4, 3, 5]), None),
        ("torch", call_of("torch.matmul", input=[3], other=[7, 3, 5]), None),
        ("torch", call_of("torch.nn.functional.linear", input=[2, 6, 3], weight=[5, 3], bias=[5]), None),
    ],
)  # fmt: skip
def test_what_makes_a_call_invalid(framework, program, violation):
    found = [departure.text for departure in framework_named(framework).departures(program)]
    assert found == ([violation] if violation else [])
