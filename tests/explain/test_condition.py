"""The search for a condition, against rules that stand in for a faulty kernel."""

import random

import pytest

from minrepro.explain.condition.infer import search, space_around
from minrepro.frameworks import framework_named
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program
from minrepro.model.tensor import Tensor


def program(name, **shapes):
    call = Call(f"torch.nn.functional.{name}", tuple(Arg(role, Ref(role)) for role in shapes))
    return Program({role: Tensor(shape, "float16") for role, shape in shapes.items()}, (call,))


def attention(*shape):
    return program("scaled_dot_product_attention", query=shape, key=shape, value=shape)


def condition_of(rule, call, reduced=None):
    space = space_around(call, reduced or call, framework_named("torch"))
    return search(space, lambda points, _: [bool(rule(space.quantities(p))) for p in points], lambda: 1000)[0]


@pytest.mark.parametrize(
    ("rule", "expression"),
    [
        (lambda q: q["output_elements"] >= 4096, "output_elements >= 4096"),
        (
            lambda q: q["in_channels"] % 4 and q["dtype"] == "float16",
            "dtype == 'float16' and in_channels % 4 != 0",
        ),
        (
            lambda q: q["batch"] <= 12 and q["kernel[0]"] == q["kernel[1]"],
            "batch <= 12 and kernel[0] == kernel[1]",
        ),
    ],
)
def test_a_convolutions_condition(rule, expression):
    found = condition_of(rule, program("conv2d", input=(8, 6, 20, 24), weight=(10, 6, 3, 3)))
    assert found.expression == expression and found.agreed == found.tested >= 16


def test_either_of_two_sizes_is_not_their_product():
    found = condition_of(
        lambda q: max(q["batch"], q["heads"]) >= 65536, attention(81920, 4, 8, 16), attention(65536, 1, 1, 1)
    )
    assert sorted(found.expression.split(" or ")) == ["batch >= 65536", "heads >= 65536"]


def test_a_claim_is_narrowed_to_what_a_formula_fits():
    def rule(q):
        is_usual = (q["query_length"], q["head_dim"], q["dtype"]) == (8, 16, "float16")
        return q["batch"] >= 128 if is_usual else random.Random(str(q)).random() < 0.5

    found = condition_of(rule, attention(200, 1, 8, 16), attention(128, 1, 8, 16))
    assert "head_dim == 16" in found.expression and found.expression.endswith("(batch >= 128)")
    assert "as in your call" in found.text


def test_noise_gets_no_condition():
    def rule(q):
        return q["batch"] == 200 or random.Random(str(q)).random() < 0.5

    assert condition_of(rule, attention(200, 1, 8, 16)) is None


def test_a_narrow_claim_names_what_was_varied():
    call = program("conv2d", input=(300, 6, 20, 24), weight=(10, 6, 3, 3))
    space = space_around(call, call, framework_named("torch"))
    own = space.quantities(space.start)

    def rule(q):
        is_usual = all(q[name] == own[name] for name in own if name not in ("batch", *space.derived))
        return is_usual or random.Random(str(q)).random() < 0.5

    assert condition_of(rule, call).text.startswith("With all but batch as in your call, it fails at every size")
