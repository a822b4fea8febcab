"""Lifting, rules and rendering for TensorFlow."""

import json
from dataclasses import replace

import pytest
from helpers import python

from minrepro.frameworks.tensorflow import FRAMEWORK
from minrepro.frameworks.tensorflow.calls import COMPILED, FUNCTION, OPEN_SHAPES, may_replay
from minrepro.frameworks.tensorflow.graphs import lift_graph
from minrepro.frameworks.tensorflow.lift import public
from minrepro.model.errors import UsageError
from minrepro.model.failure import Failure
from minrepro.model.literals import Ref, Symbol
from minrepro.model.program import Arg, Call, CallResult, Check, Program
from minrepro.model.recording import Event, Operand, Recording
from minrepro.model.tensor import Tensor, Values
from minrepro.symptoms import symptom_of


def raw(op, **args):
    named = tuple(Arg(name, value, keyword=True) for name, value in args.items())
    return Call(f"tf.raw_ops.{op}", named, (CallResult("y", Tensor(())),))


def convolution(shape, device="cpu", **options):
    inputs = {"x": Tensor(shape, device=device), "w": Tensor((3, 3, 2, 6), device=device)}
    call = raw("Conv2D", input=Ref("x"), filter=Ref("w"), strides=(1, 1, 1, 1), padding="SAME", **options)
    return public(Program(inputs, (call,)))


@pytest.mark.parametrize(
    "call",
    [
        raw("WriteFile", filename=Ref("x"), contents=Ref("x")),
        raw("EagerPyFunc", input=(Ref("x"),)),
        raw("AsString", input=Ref("x")),
        raw("Relu", features="text"),
        raw("Cast", x=Ref("x"), DstT=Symbol("tf.io.gfile.rmtree")),
        raw("Cast", x=Ref("x"), DstT=Symbol("tf.string")),
        Call("tf.io.write_file"),
        Call("tf.raw_ops.os.Abc"),
    ],
)
def test_calls_that_could_have_side_effects_are_never_replayed(call):
    assert not may_replay(call, [Tensor(())])
    event = Event(1, call, (Operand(1, 0, Tensor(())),), finished=False)
    assert not list(FRAMEWORK.error_guesses(Recording("tensorflow", Failure("exception", "E", ""), 1, (event,)), True))


def node(op, shape, dtype="float32", /, **inputs):
    args = [{"name": name, "value": {"ref": ref}, "structural": name == "shape"} for name, ref in inputs.items()]
    described = {"name": op, "target": f"tf.raw_ops.{op}", "args": args, "replayable": True}
    return {**described, "compiled": False, "on_cpu": False, "outputs": [{"shape": shape, "dtype": dtype, "path": []}]}


def lifted(nodes):
    event = Event(7, Call("tf.function"), (Operand(1, 0, Tensor((5, 3))),), graph="g")
    return lift_graph(Recording("tensorflow", Failure("exception", "E", ""), graphs={"g": {"nodes": nodes}}), event)


def test_an_open_batch_takes_the_size_that_was_fed():
    fed = {"name": "x", "fed": True, "outputs": [{"shape": [None, 3]}]}
    ops = [node("Relu", [None, 3], features="0:0"), node("Shape", [2], "int32", input="1:0")]
    graph = lifted([fed, *ops, node("Reshape", [None, 3], tensor="1:0", shape="2:0")])
    assert graph.program.calls[-1].get("shape") == (5, 3)
    assert graph.named(["StatefulPartitionedCall/Reshape"]) == [1]


def test_a_damaged_graph_is_bad_input():
    with pytest.raises(UsageError, match="damaged"):
        lifted([node("Relu", [1], features="9:0")])


def test_dials_follow_the_data_format():
    program = convolution((8, 4, 10, 12), "cuda", data_format="NCHW")
    parameters = next(FRAMEWORK.size_parameters(program, 0))
    smaller = parameters.build({**parameters.sizes, "groups": 1, "height": 5})
    assert [tensor.shape for tensor in smaller.inputs.values()] == [(8, 2, 5, 12), (3, 3, 2, 3)]
    assert 'tf.device("/GPU:0")' in FRAMEWORK.render(program).source
    (channels_last,) = FRAMEWORK.rewrites(program, 0)
    assert channels_last.inputs["x"].shape == (8, 10, 12, 4)


def rendered(program):
    kind = "mismatch" if program.check and program.check.kind == "cpu" else "nan"
    return FRAMEWORK.render(program, symptom_of(Failure(kind, "", "")).check_lines)


def test_rendered_scripts_run(tmp_path):
    plain = convolution((1, 4, 4, 2))
    nan = plain.with_inputs({"x": replace(plain.inputs["x"], values=Values.of(float("nan")))})
    switches = ("deterministic", "no_tf32", "memory_growth", "autoclustering", "optimizer.auto_mixed_precision")
    regions = (FUNCTION, COMPILED, replace(FUNCTION, options=(OPEN_SHAPES,)))
    passing = [
        replace(plain, settings=dict.fromkeys(switches, True)),
        replace(plain, free_bytes=64 << 20),
        *(plain.with_calls([replace(plain.calls[0], regions=(region,))]) for region in regions),
        *(replace(plain, check=Check(kind, 0.01)) for kind in ("finite", "not-nan", "cpu")),
        plain.map_inputs(lambda tensor: replace(tensor, dtype="float16", values=Values("normal", 2))),
    ]
    scripts = [*map(rendered, passing), FRAMEWORK.shape_only(plain)]
    failing = [rendered(replace(nan, check=Check(kind))) for kind in ("finite", "not-nan")]
    runner = """
import json, sys
for source in json.load(sys.stdin):
    try:
        exec(source, {})
        print("passed")
    except AssertionError:
        print("failed")
"""
    sources = json.dumps([script.source for script in (*scripts, *failing)])
    done = python("-c", runner, cwd=tmp_path, input=sources, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.stdout.split() == ["passed"] * len(scripts) + ["failed"] * len(failing), done.stderr[-3000:]
