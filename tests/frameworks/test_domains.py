"""What the documentation allows, and the rules that shrink a call without leaving it."""

from dataclasses import replace

import numpy as np
import pytest

from minrepro.frameworks import framework_named
from minrepro.frameworks.jax.custom import ATTENTION, with_boolean_mask
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program
from minrepro.model.tensor import Tensor, Values

TORCH, JAX = framework_named("torch"), framework_named("jax")
F = "torch.nn.functional"
HEADS = dict.fromkeys(("query", "key", "value"), Tensor((1, 2, 2, 8)))


def call_of(target, /, **arguments):
    inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    args = tuple(Arg(name, Ref(name) if name in inputs else value) for name, value in arguments.items())
    return Program(inputs, (Call(target, args),))


def holding(values, dtype="float32"):
    array = np.array(values, dtype)
    return Tensor(array.shape, dtype, values=Values.recorded(array))


def ctc(scores, targets, frames, lengths):
    integers = {"targets": targets, "input_lengths": frames, "target_lengths": lengths}
    tensors = {name: holding(values, "int32") for name, values in integers.items()}
    return call_of(f"{F}.ctc_loss", log_probs=holding(scores), **tensors)


def attention(mask):
    return call_of(f"{F}.scaled_dot_product_attention", **HEADS, attn_mask=mask)


EVEN = np.full((2, 1, 2), np.log(0.5))


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (call_of(f"{F}.conv1d", input=Tensor((1, 2, 3)), weight=Tensor((1, 2, 1)), groups=1), None),
        (call_of(f"{F}.conv1d", input=Tensor((1, 2, 3)), weight=Tensor((1, 2, 1)), groups=0), "groups is below 1"),
        (call_of(f"{F}.conv1d", input=Tensor((2, 3)), weight=Tensor((1, 2, 1))), "no batch axis"),
        (call_of(f"{F}.batch_norm", input=Tensor((1,))), "fewer than 2 axes"),
        (attention(holding([[0, -np.inf]])), None),
        (attention(holding([[0, 0], [-np.inf, -np.inf]])), "fully masked"),
        (attention(Tensor((2, 2), "bool")), "fully masked"),
        (attention(Tensor((2, 3))), "disagree about the key's length"),
        (call_of("torch.softmax", input=holding([[0, 0], [-np.inf, -np.inf]]), dim=0), None),
        (call_of("torch.softmax", input=holding([[0, 0], [-np.inf, -np.inf]]), dim=1), "fully masked"),
        (call_of(f"{F}.kl_div", input=holding([-1]), target=holding([-1])), "not probabilities"),
        (call_of(f"{F}.kl_div", input=holding([-1]), target=holding([-1]), log_target=True), None),
        (ctc(EVEN, [1], [2], [1]), None),
        (ctc(EVEN, [0], [2], [1]), "the blank"),
        (ctc(np.zeros((2, 1, 2)), [1], [2], [1]), "not normalised"),
    ],
)
def test_departures(program, words):
    found = [departure.text for departure in TORCH.departures(program) if "an input holds" not in departure.text]
    assert [words in text for text in found] == ([True] if words else [])


def test_a_nan_cannot_turn_into_an_infinity():
    def departures(number):
        inputs = {"x": Tensor((2,), values=Values.of(number))}
        return set(TORCH.departures(Program(inputs, (Call("torch.sqrt", (Arg("input", Ref("x")),)),))))

    assert departures(1e30) < departures(float("nan")) and not departures(-float("inf")) <= departures(float("nan"))


def test_every_smaller_ctc_call_is_valid_and_keeps_its_dtypes():
    scores = np.random.default_rng(0).standard_normal((12, 4, 9))
    scores -= np.logaddexp.reduce(scores, -1, keepdims=True)
    smaller = list(TORCH.rewrites(ctc(scores, [1, 2, 3, 4, 4, 8, 5, 6], [12] * 4, [3, 2, 1, 2]), 0))
    assert (12, 2, 9) in [program.inputs["log_probs"].shape for program in smaller]
    for program in smaller:
        assert not list(TORCH.departures(program))
        assert {data.array.dtype.name for data in TORCH.render(program).files.values()} <= {"float32"}


@pytest.mark.parametrize(("bias", "mask"), [([0, -1e30], [True, False]), ([0.5, -1e30], None)])
def test_a_bias_that_jax_made_from_a_mask_is_a_mask_again(bias, mask):
    program = with_boolean_mask(call_of(ATTENTION, **HEADS, bias=replace(holding([[[bias]]]), dtype="bfloat16")))
    if mask is None:
        assert program is None
    else:
        assert f"jnp.array([[[{mask}]]], jnp.bool_)" in JAX.render(program).source
        assert program.calls[0].get("mask") and not program.calls[0].get("bias")
