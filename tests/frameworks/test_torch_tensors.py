"""The text that makes a tensor gives exactly the layout that was asked for."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minrepro.frameworks import framework_named
from minrepro.frameworks.torch.tensors import standalone
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program
from minrepro.model.tensor import Tensor


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(2, 4), min_size=1, max_size=5))
    offset = draw(st.integers(0, 3))
    view = torch.zeros(offset + math.prod(shape))[offset:].view(shape).permute(draw(st.permutations(range(len(shape)))))
    return draw(st.sampled_from([view, view[..., :-1], view[None].expand(3, *view.shape)]))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(views())
def test_layouts_round_trip(view):
    tensor = Tensor(tuple(view.shape), strides=view.stride(), offset=view.storage_offset(), requires_grad=True)
    made = eval(standalone(tensor, None, None))
    assert (made.shape, made.storage_offset()) == (view.shape, view.storage_offset())
    assert all(a == b for a, b, size in zip(made.stride(), view.stride(), view.shape) if size > 1)
    assert made.is_leaf and made.requires_grad


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(
    ("layout", "name"),
    [(torch.channels_last, "on contiguous operands"), (torch.contiguous_format, "in the channels-last layout")],
)
def test_a_variant_changes_the_layout_of_a_convolution_with_one_channel_per_group(groups, layout, name):
    x, w = torch.zeros(2, 4, 5, 5).to(memory_format=layout), torch.zeros(4, 4 // groups, 3, 3).to(memory_format=layout)
    inputs = {key: Tensor(tuple(each.shape), strides=each.stride()) for key, each in (("x", x), ("w", w))}
    call = Call("torch.nn.functional.conv2d", (Arg("input", Ref("x")), Arg("weight", Ref("w"))))
    program = Program(inputs, (call,))
    [variant] = [each for each in framework_named("torch").all_variants(program, None) if each.name == name]
    operands = [eval(variant.templates(program)[key].format(key), {"torch": torch, "x": x, "w": w}) for key in "xw"]
    assert not torch.conv2d(*operands, groups=groups).is_contiguous(memory_format=layout)


def test_shrinking_keeps_channels_last_and_misalignment():
    tensor = Tensor((45, 64, 32, 32), "float16", strides=(65536, 1, 2048, 64), offset=5).resized((1, 8, 1, 2))
    assert (tensor.strides, tensor.offset) == ((16, 1, 16, 8), 5)
