"""A script can make each of its inputs, and a trial that dies in minrepro's own lines is noticed."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import skip_without

from minrepro.engine.ill_written import is_ill_written
from minrepro.frameworks import framework_named
from minrepro.model.budget import Budget
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program
from minrepro.model.tensor import Tensor, Values
from minrepro.trials.outcome import Isolation

DTYPES = ("bool", "uint8", "int64", "bfloat16", "float32", "complex64", "float8_e4m3fn")
RECIPES = (
    Values(),
    Values("constant", 3),
    Values("normal", 2.5),
    Values("uniform", 2),
    Values.recorded(np.array([True, False])),
)


@pytest.mark.parametrize("name", ["torch", "jax", "tensorflow"])
def test_each_dtype_can_be_made_by_each_recipe(name, shared_runner):
    skip_without(name)
    inputs = {}
    for dtype in DTYPES:
        for recipe in RECIPES:
            data = recipe.data and recipe.data.array.astype(dtype if "float" not in dtype else "float32")
            values = recipe if data is None else Values.recorded(data)
            inputs[f"t{len(inputs)}"] = Tensor((2,), dtype, values=values)
    writer = framework_named(name).writer(Program(inputs, ()))
    outcome = shared_runner.run(writer.script(writer.input_lines()), Isolation.FORK, 120, Budget())
    assert outcome.passed, outcome.output


@pytest.mark.parametrize(
    ("target", "tensor", "is_ours"),
    [
        ("unknown.sin", Tensor((2,)), False),  # a library that is not installed
        ("sin", Tensor((2,)), True),
        ("torch.sin", Tensor((2,), "float4_e2m1fn_x2", values=Values("ones")), True),
        ("torch.bitwise_not", Tensor((2,)), False),
    ],
)
def test_a_trial_that_dies_around_its_calls_is_told_from_one_that_dies_in_them(target, tensor, is_ours, shared_runner):
    torch = framework_named("torch")
    program = Program({"x": tensor}, (Call(target, (Arg("input", Ref("x")),)),))
    script = torch.render(program)
    script = replace(script, source=script.source.replace("import sin\n", ""))
    outcome = shared_runner.run(script, Isolation.FORK, 120, Budget())
    assert not outcome.passed
    assert is_ill_written(program, outcome, torch) == is_ours, outcome.output
