"""The reducer alone, against oracles that are plain functions."""

import time
import zlib
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minrepro.frameworks import framework_named
from minrepro.model.budget import Budget
from minrepro.model.literals import Apply, Lambda, Ref
from minrepro.model.program import Arg, Call, CallResult, Program, Region
from minrepro.model.tensor import Tensor, Values
from minrepro.model.threads import Threads
from minrepro.reduce.program import PASSES
from minrepro.reduce.program.axes import all_size_parameters
from minrepro.reduce.program.order import size_key
from minrepro.reduce.program.rules import ProgramSubject, Rules
from minrepro.reduce.program.search import Search
from minrepro.reduce.reduction import Reduction

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


THREADS = Threads()


@dataclass
class FunctionJudge:
    shows: object
    width: int = 1
    patience = trial_count = 0

    def fails(self, program, budget):
        return self.shows(program)

    def confirms(self, program):
        return True


class PlainPrograms(ProgramSubject):
    passes = PASSES
    render = fingerprint = staticmethod(repr)

    def size(self, case):
        return size_key(case, self.rules)


def problem_of(program, fails, rules=None, width=1):
    return Reduction(program, PlainPrograms(rules or Rules()), FunctionJudge(fails, width), THREADS, Budget())


def reduced(program, fails, rules=None, width=1):
    problem = problem_of(program, fails, rules, width)
    problem.reduce({})
    return problem.best


def one_call(target, *options, **shapes):
    args = (*(Arg(name, Ref(name)) for name in shapes), *options)
    return Program({name: Tensor(shape) for name, shape in shapes.items()}, (Call(target, args),))


tensors = st.builds(
    Tensor,
    st.lists(st.integers(1, 40), max_size=3).map(tuple),
    st.sampled_from(["float32", "float16", "int64"]),
    offset=st.integers(0, 3),
    requires_grad=st.booleans(),
    values=st.sampled_from([Values(), Values("normal"), Values.of(7)]),
)


@st.composite
def programs(draw):
    inputs = {f"x{index}": tensor for index, tensor in enumerate(draw(st.lists(tensors, min_size=1, max_size=3)))}
    names, calls = list(inputs), []
    for index in range(draw(st.integers(1, 6))):
        args = [Arg("input", Ref(name)) for name in draw(st.lists(st.sampled_from(names), min_size=1, max_size=2))]
        args += [Arg.option("stride", size) for size in draw(st.lists(st.integers(0, 9), max_size=1))]
        regions = draw(st.sampled_from([(), (Region("jit"),), (Region("jit"), Region("grad"))]))
        calls.append(Call(f"op{index}", tuple(args), (CallResult(f"y{index}", draw(tensors)),), regions))
        names.append(f"y{index}")
    flags = draw(st.dictionaries(st.sampled_from("ab"), st.booleans()))
    return Program(inputs, tuple(calls), flags).with_calls(calls)


def arbitrary_oracle(original, salt, odds):
    return lambda program: program == original or zlib.crc32(f"{salt}{program!r}".encode()) % odds == 0


@seeded
@given(programs(), st.integers(), st.integers(1, 12))
def test_the_result_still_fails_and_no_pass_improves_it(program, salt, odds):
    fails = arbitrary_oracle(program, salt, odds)
    first = problem_of(program, fails)
    first.reduce({})
    best = first.best
    assert fails(best)
    assert {name for call in best.calls for name in call.operands} <= best.tensors.keys()
    for single_pass in PASSES:
        problem = problem_of(best, fails)
        # On purpose, sizes are not searched again after a change of values alone.
        problem.subject.searched, problem.subject.boundaries = first.subject.searched, first.subject.boundaries
        single_pass(problem)
        assert problem.best == best


@seeded
@given(programs(), st.integers(), st.integers(2, 12))
def test_the_result_does_not_depend_on_the_number_of_jobs(program, salt, odds):
    fails = arbitrary_oracle(program, salt, odds)

    def fails_in_a_moment(candidate):
        time.sleep(0.001)  # or no other trial would be started beside it
        return fails(candidate)

    assert reduced(program, fails, width=1) == reduced(program, fails_in_a_moment, width=5)


@pytest.mark.parametrize("threshold", [2, 3, 129, 1000, 65536, 65537, 81920])
def test_finds_the_exact_boundary(threshold):
    best = reduced(one_call("op", x=(3, 81920, 80)), lambda p: max((*p.inputs["x"].shape, 0)) >= threshold)
    assert best.inputs["x"].shape == (threshold,)


@pytest.mark.parametrize(("threshold", "near"), [(65536, {32769, 65536, 65535, 65472}), (65537, {65537, 65536, 32769})])
def test_a_limit_at_a_power_of_two_needs_no_bisection(threshold, near):
    program, tried = one_call("op", x=(81920,)), []

    def fails(candidate):
        tried.append(candidate.inputs["x"].elements)
        return tried[-1] >= threshold

    search = Search(problem_of(program, fails), next(all_size_parameters(program, Rules())))
    search.lower(*search.sizes)
    assert {size for size in tried if size > 16} - {32768} == near


def test_a_size_that_fails_because_it_is_odd_stays_odd_and_gets_small():
    problem = problem_of(one_call("op", x=(149,)), lambda each: (n := each.inputs["x"].elements) > 16 and n % 4 != 0)
    search = Search(problem, next(all_size_parameters(problem.best, Rules())))
    search.lower(*search.sizes)
    assert list(search.sizes.values()) == [17]


def test_a_change_of_values_does_not_repeat_the_search_of_pairs():
    program = one_call("op", x=(5, 7, 9)).map_inputs(lambda tensor: replace(tensor, values=Values("normal")))
    on_zeros = []

    def fails(candidate):
        x = candidate.inputs["x"]
        if x.values.kind == "zeros":
            on_zeros.append(x.shape)
        return x.shape == (5, 7, 9)

    assert reduced(program, fails).inputs["x"] == Tensor((5, 7, 9))
    assert (5, 7, 8) in on_zeros and (5, 6, 8) not in on_zeros


def test_all_axes_but_the_largest_go_in_one_step():
    program = one_call("op", x=(3, 81920, 80, 5))
    tried = []

    def fails(candidate):
        tried.append(candidate.inputs["x"].shape)
        return max(tried[-1]) >= 70000

    Search(problem_of(program, fails), next(all_size_parameters(program, Rules()))).to_floors()
    assert tried == [(3, 1, 1, 1), (1, 81920, 1, 1), (1, 1, 1, 1)]


def test_keeps_an_alignment():
    def fails(program):
        return any(size % 8 == 0 and size >= 200 for size in program.inputs["x"].shape)

    assert reduced(one_call("op", x=(640, 5)), fails).inputs["x"].shape == (200,)


def test_trades_axes_to_reach_a_product():
    best = reduced(one_call("op", x=(13, 13)), lambda p: p.inputs["x"].elements > 130)
    assert best.inputs["x"].shape == (131,)


def test_equal_sizes_move_together():
    def fails(program):
        x, w = (program.inputs[name].shape for name in program.calls[0].operands)
        return len(x) == len(w) == 2 and x[1] == w[0] >= 5 and x[0] != w[1]

    best = reduced(one_call("op", x=(32, 48), w=(48, 10)), fails)
    assert sum(tensor.elements for tensor in best.inputs.values()) == 15


def test_a_grouped_convolution_stays_well_formed():
    def fails(program):
        call = program.calls[0]
        x, w = (program.inputs[name].shape for name in call.operands)
        groups = call.get("groups", 1)
        return (
            len(x) == len(w) > 2 and groups >= 3 and x[1] == w[1] * groups and not w[0] % groups and x[2] >= w[2] >= 2
        )

    options = (Arg.option("groups", 8), Arg.option("stride", (2, 2)))
    program = one_call("torch.nn.functional.conv2d", *options, input=(16, 64, 30, 30), weight=(128, 8, 5, 5))
    best = reduced(program, fails, framework_named("torch"))
    assert framework_named("torch").render(best).source.splitlines()[-3:] == [
        "x = torch.zeros(1, 3, 2)",
        "w = torch.zeros(3, 1, 2)",
        "F.conv1d(x, w, groups=3)",
    ]


def test_keeps_exactly_the_calls_that_matter():
    calls = [
        Call(f"op{i}", (Arg("input", Ref(f"y{i - 1}")),), (CallResult(f"y{i}", Tensor((4,))),), (Region("jit"),))
        for i in range(200)
    ]
    program = Program({"y-1": Tensor((4,))}, tuple(calls), {"needed": True, "idle": True})
    best = reduced(program, lambda p: {"op17", "op150"} <= {c.target for c in p.calls} and "needed" in p.settings)
    assert [replace(call, args=(), results=()) for call in best.calls] == [Call("op17"), Call("op150")]
    assert best.settings == {"needed": True}


def test_two_calls_of_one_op_shrink_in_step():
    def attend(suffix):
        args = tuple(Arg(name, Ref(name + suffix)) for name in ("query", "key", "value"))
        return Call("torch.nn.functional.scaled_dot_product_attention", args)

    def fails(program):
        shapes = {tensor.shape for tensor in program.inputs.values()}
        return (
            len(program.calls) == 2 and len(shapes) == 1 and any(len(s) == 4 and s[1] > 1 and s[3] > 7 for s in shapes)
        )

    calls = (attend("1"), attend("2"))
    program = Program({name: Tensor((4, 4, 128, 64)) for call in calls for name in call.operands}, calls)
    assert [t.shape for t in reduced(program, fails, framework_named("torch")).inputs.values()] == [(1, 2, 1, 8)]


def test_a_threshold_on_the_result_is_met_with_two_sizes_near_its_root():
    def fails(program):
        x, w = (program.inputs[name].shape for name in program.calls[0].operands)
        return len(x) == len(w) == 3 and x[1] == w[1] and x[2] >= w[2] and x[0] * w[0] * (x[2] - w[2] + 1) >= 1 << 20

    program = one_call("torch.nn.functional.conv1d", input=(4, 2, 1 << 18), weight=(4, 2, 3))
    best = reduced(program, fails, framework_named("torch"))
    assert sum(tensor.elements for tensor in best.inputs.values()) == 2 << 10


def test_sizes_are_not_traded_for_a_trifle():
    def fails(program):
        rows, row = (program.inputs[name].shape for name in ("x", "y"))
        return len(rows) == 2 and rows[1:] == row and rows[0] * rows[1] >= 5 << 20 and rows[0] >= 4096 and row[0] > 9

    assert reduced(one_call("op", x=(32768, 1024), y=(1024,)), fails).inputs["x"].shape == (5120, 1024)


def test_an_option_inside_an_expression_goes_with_the_size_that_it_made_up_for():
    inner = Apply("f", (Ref("x"), Ref("w")), (("padding", 1),))
    program = Program({"x": Tensor((2,)), "w": Tensor((2, 3, 3))}, (Call("g", (Arg("branch", Lambda((), inner)),)),))

    def fails(case):
        body = case.calls[0].args[0].value.body
        if not isinstance(body, Apply):
            return False
        return case.inputs["w"].shape == ((2, 3, 3) if body.keywords else (2, 1, 1))

    assert reduced(program, fails).inputs["w"].shape == (2, 1, 1)
