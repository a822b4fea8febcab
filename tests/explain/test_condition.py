"""The search for a condition, against rules that stand in for a faulty kernel."""

import random
from dataclasses import replace

import pytest

from minrepro.explain.condition.choices import side_choices
from minrepro.explain.condition.documented import words_for
from minrepro.explain.condition.formula import Evidence
from minrepro.explain.condition.infer import search, space_around
from minrepro.explain.condition.points import changed
from minrepro.frameworks import framework_named
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program, Region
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
            "in_channels % 4 != 0 and dtype == 'float16'",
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


@pytest.mark.parametrize("second", ["rows >= 474", "inner >= 370", "columns >= 280", "rows * inner >= 87690"])
def test_a_second_limit_far_from_the_users_call_is_found(second):
    truth = f"(output_elements >= 19546 or {second}) and inner % 4 != 0"
    call = program("linear", input=(237, 185), weight=(140, 185))
    space = space_around(call, program("linear", input=(140, 1), weight=(140, 1)), framework_named("torch"))

    def run(points, _):
        return [bool(eval(truth, dict(space.quantities(point)))) for point in points]

    found = search(space, run, lambda: 1000)[0]
    for rows, inner, columns in [(700, 1, 2), (2, 551, 2), (2, 1, 400), (450, 365, 2), (200, 185, 2)]:
        far = {**found.call, "rows": rows, "inner": inner, "columns": columns, "output_elements": rows * columns}
        assert eval(found.expression, far) == eval(truth, far)


def test_a_claim_is_narrowed_to_what_a_formula_fits():
    def rule(q):
        is_usual = (q["query_length"], q["head_dim"], q["dtype"]) == (8, 16, "float16")
        return q["batch"] >= 128 if is_usual else random.Random(str(q)).random() < 0.5

    found = condition_of(rule, attention(200, 1, 8, 16), attention(128, 1, 8, 16))
    assert "head_dim == 16" in found.scope and found.expression == f"(batch >= 128) and {found.scope}"
    assert eval(found.expression, found.call)
    assert "as in your call" in found.text


def test_noise_gets_no_condition():
    def rule(q):
        return q["batch"] == 200 or random.Random(str(q)).random() < 0.5

    assert condition_of(rule, attention(200, 1, 8, 16)) is None


def test_a_claim_that_only_restates_the_users_call_is_not_made():
    call = program("conv2d", input=(300, 6, 20, 24), weight=(10, 6, 3, 3))
    space = space_around(call, call, framework_named("torch"))
    own = space.quantities(space.start)

    def rule(q):
        is_usual = all(q[name] == own[name] for name in own if name not in ("batch", *space.derived))
        return is_usual or random.Random(str(q)).random() < 0.5

    assert condition_of(rule, call) is None


def test_a_mask_is_varied():
    call = program(
        "scaled_dot_product_attention", **dict.fromkeys(("query", "key", "value"), (6, 2, 8, 16)), attn_mask=(8, 1)
    )
    call = call.with_inputs({"attn_mask": replace(call.inputs["attn_mask"], offset=3)})
    found = condition_of(lambda q: q["mask_broadcasts_keys"] and q["mask_offset"] % 8, call)
    assert (found.expression, found.scope) == ("mask_broadcasts_keys and mask_offset % 8 != 0", "True")


def test_a_transposition_is_varied_and_an_alignment_is_no_bound():
    call = program("linear", input=(149, 64), weight=(32, 64))
    call = call.with_inputs({"input": replace(call.inputs["input"], strides=(1, 149))})
    found = condition_of(lambda q: q["transpose_a"] and q["rows"] % 4, call)
    assert found.expression == "rows % 4 != 0 and transpose_a"


def test_a_setting_that_is_off_reads_as_off():
    call = replace(attention(4, 2, 8, 16), settings={"sdp.flash": False})
    assert condition_of(lambda q: not q["sdp_flash"], call).expression == "not sdp_flash"


def test_an_op_without_a_family_has_the_names_of_its_parameters():
    call = program("grid_sample", input=(6, 8, 5, 7), grid=(6, 9, 11, 2))
    found = condition_of(lambda q: q["grid_shape[1]"] * q["grid_shape[2]"] >= 50, call)
    assert found.expression == "grid_shape[1] * grid_shape[2] >= 50" and eval(found.expression, found.call)


def test_sizes_that_are_only_guessed_to_be_coupled_are_part_of_the_scope():
    found = condition_of(lambda q: q["input_shape[0]"] >= 128, program("mse_loss", input=(200, 3), target=(200, 3)))
    assert "input_shape[0] == target_shape[0]" in found.scope and found.expression.startswith("(input_shape[0] >= 128)")


def test_the_modes_of_an_argument_are_read_from_its_paragraph():
    docstring = "Args:\n    mode (str): ``'near'`` |\n        ``'far'``.\n    edge (str): ``'wrap'``"
    assert words_for("mode", docstring) == ["near", "far"]


def test_a_flag_that_is_off_reads_as_off_and_the_context_is_named():
    plain = program("batch_norm", input=(8, 4, 6), running_mean=(4,), running_var=(4,))
    flagged = replace(plain.calls[0], args=(*plain.calls[0].args, Arg.option("training", False)))
    call = plain.with_call(0, replace(flagged, regions=(Region("vmap"),)))
    space = space_around(call, call, framework_named("torch"), side_choices(call, [], {}))

    def run(points, _):
        return [space.build(point).calls[0].get("training") is False for point in points]

    assert search(space, run, lambda: 1000)[0].text == "Under vmap, it fails when not training."


def lstm(*shape, **options):
    sizes = (Arg("input_size", shape[-1]), Arg("hidden_size", 128))
    args = (Arg("input", Ref("x")), *sizes, *(Arg.option(name, value) for name, value in options.items()))
    return Program({"x": Tensor(shape)}, (Call("torch.nn.LSTM", args),))


def test_the_axes_move_with_a_flag_that_names_them():
    call = lstm(2, 70000, 16, batch_first=True)
    (flag,) = side_choices(call, [], {})
    assert flag.apply(call, False).inputs["x"].shape == (70000, 2, 16)


def test_a_long_sequence_is_not_tried_as_so_many_layers():
    space = space_around(lstm(70000, 2, 16, num_layers=3), lstm(65536, 1, 1), framework_named("torch"))
    smallest = {"length": 1, "batch": 1, "input_size": 1, "hidden_size": 1}
    assert space.quantities(changed(space.start, **smallest, layers=8))
    assert space.quantities(changed(space.start, **smallest, layers=65536)) is None


def test_a_size_may_be_negative_in_the_users_call():
    args = (Arg("input", Ref("x")), Arg("pad", (-24, 0)))
    call = Program({"x": Tensor((200,))}, (Call("torch.nn.functional.pad", args),))
    assert "input_shape[0] >= 100" in condition_of(lambda q: q["input_shape[0]"] >= 100, call).expression


def test_a_kernel_that_takes_only_aligned_sizes_is_not_said_to_fail_at_every_size():
    def product(rows, inner, columns):
        call = Call("torch.mm", (Arg("input", Ref("a")), Arg("mat2", Ref("b"))))
        return Program({"a": Tensor((rows, inner)), "b": Tensor((inner, columns))}, (call,))

    def run(points, _):
        sizes = map(space.quantities, points)
        return [True if q["inner"] % 16 else None if q["columns"] % 16 else False for q in sizes]

    space = space_around(product(512, 136, 512), product(1, 1, 1), framework_named("torch"))
    assert "inner % 16 != 0" in search(space, run, lambda: 1000)[0].expression


def test_a_product_that_moved_with_one_size_only_is_not_named():
    calls = [{"input_elements": 256 * size, "batch": size} for size in (1, 900, 65535, 65536, 70000)]
    evidence = Evidence(calls, [call["batch"] >= 65536 for call in calls], derived=["input_elements"])
    formulas = list(map(str, evidence.formulas()))
    assert formulas[0] == "batch >= 65536" and "input_elements" not in " ".join(formulas)
