"""--slow also times a call at a slightly smaller size, and on indices that collide as the user's do."""

from minrepro.frameworks import framework_named
from minrepro.frameworks.replay import like_the_users
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program
from minrepro.model.tensor import Tensor, Values
from minrepro.probe.profile import spread_of
from minrepro.symptoms.neighbours import neighbours


def program(target, *others, **tensors):
    return Program(tensors, (Call(target, (*(Arg(name, Ref(name)) for name in tensors), *others)),))


def test_equal_sizes_are_cut_together_to_the_boundary_below():
    call = program("torch.linalg.eigh", input=Tensor((8, 35, 35)))
    [variant] = neighbours(call, framework_named("torch"))
    assert variant.advice.endswith("at 32") and variant.templates(call) == {"input": "{}[:, :32, :32].contiguous()"}


def test_a_size_that_stands_for_two_axes_is_not_cut():
    """Cut as one, these would be a five-hundredth of the work."""
    over_two_axes = Arg("dimension_numbers", (((0, 1), (0, 1)), ((), ())))
    call = program("jax.lax.dot_general", over_two_axes, lhs=Tensor((512, 1024, 2)), rhs=Tensor((512, 1024, 2)))
    assert not list(neighbours(call, framework_named("jax")))


def test_indices_keep_how_often_they_collide():
    assert (spread_of([25] * 4), spread_of([97, 1, 1, 1])) == (4, 1)
    call = program("torch.nn.functional.embedding", input=Tensor((400,), "int64"), weight=Tensor((50, 4)))
    [timed] = like_the_users(call, {"input": 4})
    assert [tensor.values for tensor in timed.inputs.values()] == [Values("uniform", 4), Values("normal")]
