"""The formats of operations other than plain convolutions, and the scripts that rebuild them."""

import json
import re

import pytest
from helpers import FIXTURES, skip_without
from pastes import FORMS, described, log_of, source_of

from minrepro.frameworks.jax.render import INSIST_ON_GPU
from minrepro.model.budget import Budget
from minrepro.model.script import Script
from minrepro.trials.outcome import Isolation


def report(name):
    return (FIXTURES / "reports" / f"{name}.log").read_text()


def field(name, value):
    return f"i!  {name}: type=int; val={value}\n"


CUBLAS = (
    "I! cuBLAS (v12.4) function cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t, int) called:\n"
    + "".join(map(field, ("transa", "transb", "m", "n", "k"), ("CUBLAS_OP_T(1)", "CUBLAS_OP_N(0)", 24, 10, 16)))
    + "".join(map(field, ("Atype", "lda", "ldb", "batchCount"), ("CUDA_R_16BF(14)", 16, 32, 3)))
    + "i! Time: 2026"
)
CUBLAS_LT = (
    "[2026-01-01 10:00:00][cublasLt][7][Trace][cublasLtMatmul] A=0X1 Adesc=[type=R_16F rows=16 cols=24 ld=16] B=0X2 "
    "Bdesc=[type=R_16F rows=16 cols=10 ld=16] D=0X3 Ddesc=[type=R_16F rows=24 cols=10 ld=24] "
    "computeDesc=[computeType=COMPUTE_32F scaleType=R_32F transa=OP_T epilogue=EPILOGUE_RELU_BIAS] beta=0"
)
INT8 = (
    "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmul with transpose_mat1 0 "
    "transpose_mat2 0 m 24 n 20 k 16 mat1_ld 24 mat2_ld 16 result_ld 24 abType 3 cType 10 computeType 72 scaleType 10"
)
BATCHED = "InternalError: Blas xGEMMBatched launch failed : a.shape=[6,10,16], b.shape=[6,24,16], m=10, n=24, k=16, batch_size=6\n2026-01-01 next"
XLA_GEMM = (
    "%c = (f32[10,24]{1,0}, s8[64]{0}) custom-call(f32[16,10]{1,0} %x, f32[16,24]{1,0} %y), "
    'custom_call_target="__cublas$gemm", backend_config={"gemm_backend_config":{"alpha_real":1,"beta":0,'
    '"dot_dimension_numbers":{"lhs_contracting_dimensions":["0"],"rhs_contracting_dimensions":["0"],'
    '"lhs_batch_dimensions":[],"rhs_batch_dimensions":[]},"precision_config":{"operand_precision":["HIGHEST","HIGHEST"]},'
    '"epilogue":"DEFAULT"}}'
)
GRU = (
    report("tf_rnn")
    .replace("ThenRnnBackward", "DoRnnForward")
    .replace("2, 0, 0", "3, 0, 1")
    .replace("1, 2200", "2, 12")
)
FMHA = (
    "%a = (bf16[2,4,32,16]{3,1,2,0}, f32[2,4,32]{2,1,0}, u8[0]{0}) custom-call(%q, %k, %v), "
    'custom_call_target="__cudnn$fmhaSoftmax", operand_layout_constraints={bf16[2,32,4,16]{3,2,1,0}, '
    'bf16[2,48,2,16]{3,2,1,0}, bf16[2,48,2,16]{3,2,1,0}}, backend_config={"cudnn_fmha_backend_config": {"dropout_rate": 0, '
    '"mask_type": "CAUSAL", "bmm1_dot_dimension_numbers": {"lhs_batch_dimensions": ["0", "2"]}}}'
)
SDPA = "[cudnn_frontend] " + json.dumps(
    {
        "context": {"io_data_type": "HALF"},
        "nodes": [
            {
                "tag": "SDPA_BWD",
                "inputs": {"Q": 1, "K": 2, "V": 2},
                "outputs": {},
                "right_bound": 0,
                "dropout_probability": "3E800000",
            }
        ],
        "tensors": {"1": {"data_type": None, "dim": [2, 4, 32, 16]}, "2": {"dim": [2, 4, 48, 16]}},
    }
)
FUSION = """%fused (x: f32[2,9,9,5], w: f32[8,3,3,5]) -> f32[2,9,9,8] {
  %x = f32[2,9,9,5]{3,2,1,0} parameter(0)
  %w = f32[8,3,3,5]{3,2,1,0} parameter(1)
  %c = f32[2,9,9,8]{3,2,1,0} convolution(%x, %w), window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_o01i->b01f, operand_precision={highest,highest}, convolution_kind=fprop
  %m = f32[2,9,9,8]{3,2,1,0} maximum(%c, %zeros)
  ROOT %t = f32[2,9,9,8]{3,2,1,0} tanh(%m)
}
ROOT %f = f32[2,9,9,8]{3,2,1,0} fusion(%a, %b), kind=kCustom, calls=%fused, backend_config={"fusion_backend_config":{"kind":"__cudnn$fusion"}}"""
BATCH_GROUPS = (
    "(f32[3,3,3,4]{3,2,1,0}, u8[0]{0}) custom-call(f32[6,5,5,2]{3,2,1,0}, f32[4,3,3,2]{3,2,1,0}), window={size=3x3}, "
    'dim_labels=b01f_o01i->b01f, batch_group_count=2, custom_call_target="__cudnn$convForward"'
)
POOL = (
    'ValueError: Depth is wrong for \'{{node pool/MaxPool}} = MaxPool[T=DT_HALF, data_format="NHWC", explicit_paddings=[], '
    'ksize=[1, 3, 3, 1], padding="SAME", strides=[1, 2, 2, 1]](x)\' with input shapes: [?,9,7,16].'
)
PRODUCT = {"op": "matmul", "rows": 10, "inner": 16, "columns": 24}
HEADS = {
    "op": "attention",
    "batch": 2,
    "heads": 4,
    "query_length": 32,
    "key_length": 48,
    "head_dim": 16,
    "causal": True,
}
CASES = {
    "cublas": (CUBLAS, {**PRODUCT, "dtype": "bfloat16", "batch": 3, "transpose_a": False, "transpose_b": True}),
    "cublaslt": (CUBLAS_LT, {**PRODUCT, "transpose_b": True, "bias": True, "activation": "relu"}),
    "int8": (INT8, {**PRODUCT, "rows": 20, "dtype": "int8", "out_dtype": "int32", "bias": False}),
    "batched": (BATCHED, {**PRODUCT, "batch": 6, "transpose_a": False, "transpose_b": True}),
    "xla gemm": (XLA_GEMM, {**PRODUCT, "transpose_a": True, "transpose_b": False, "precision": "highest"}),
    "gru": (GRU, {"op": "rnn", "cell": "gru", "pass": "forward", "bidirectional": True, "length": 12}),
    "lstm": (report("tf_rnn").replace("2200", "5"), {"op": "rnn", "cell": "lstm", "pass": "backward", "length": 5}),
    "fmha": (FMHA, {**HEADS, "pass": "forward", "kv_heads": 2, "dtype": "bfloat16", "bias": False}),
    "sdpa": (SDPA, {**HEADS, "pass": "backward", "dtype": "float16", "dropout": 0.25}),
    "xformers": (report("attention"), {"op": "attention", "bias": True, "causal": False}),
    "batch norm": (
        report("tf_batch_norm").replace("FusedBatchNorm", "FusedBatchNormGrad"),
        {"op": "batch_norm", "pass": "backward"},
    ),
    "pool": (
        POOL,
        {"op": "pool", "dtype": "float16", "batch": None, "channels": 16, "input_size": [9, 7], "padding": "same"},
    ),
    "fusion": (FUSION, {"op": "conv", "in_channels": 5, "fused_ops": ["maximum", "tanh"], "precision": "highest"}),
    "batch groups": (BATCH_GROUPS, {"op": "conv", "batch": 6, "batch_groups": 2}),
    "reversal": (report("window_reversal"), {"op": "conv", "kernel_reversed": [True, True]}),
}
SPELLINGS = [(name, each) for name, (text, _) in CASES.items() for each in log_of(text).operations[0].frameworks]


@pytest.mark.parametrize("name", CASES)
def test_every_form_gives_the_operation(name):
    text, wanted = CASES[name]
    for form, change in FORMS.items():
        [found] = described(change(text))
        assert {key: found.get(key) for key in wanted} == wanted, form


@pytest.mark.parametrize("name", CASES)
def test_a_text_that_is_cut_off_gives_a_script_or_nothing(name):
    text = CASES[name][0]
    for log in (log_of(text[:end]) for end in range(1, len(text), 9)):
        assert not log.operations or compile(source_of(log), "repro.py", "exec")


def test_what_no_script_rebuilds_is_named():
    assert "# In the log, but not rebuilt: the fused tanh" in source_of(log_of(FUSION))
    assert "not rebuilt: the dropout" in source_of(log_of(SDPA), "jax")


def test_a_reordering_of_weights_is_no_convolution():
    call = '(s8[8,2,3,3,32]{4,3,2,1,0}, u8[0]{0}) custom-call(%w, %b), custom_call_target="__cudnn$convReorderFilterAndBias"'
    assert described(call) == []


def test_a_librarys_log_is_rebuilt_in_the_reporters_framework():
    assert "lax.dot_general" in source_of(log_of(f"jaxlib.xla_extension.XlaRuntimeError: INTERNAL: cublas\n{CUBLAS}"))
    assert "jit_compile=True" in source_of(
        log_of(f"tensorflow.python.framework.errors_impl.InternalError: gemm\n{XLA_GEMM}")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "framework"), SPELLINGS)
def test_the_framework_accepts_the_script(name, framework, shared_runner):
    """With no GPU, it runs on the CPU. What only cuDNN implements is traced, which checks its arguments and shapes."""
    skip_without(framework)
    source = source_of(log_of(CASES[name][0]), framework)
    if framework == "torch":
        source = re.sub(r', device="cuda"|\.cuda\(\)|torch\.(cuda\.synchronize|backends\.cuda\.enable).*', "", source)
    elif framework == "jax":
        source = source.replace(INSIST_ON_GPU, "").replace('"cudnn"', '"xla"').replace(".float16", ".bfloat16")
        if name == "lstm":
            pytest.skip("JAX's LSTM cannot be traced without cuDNN")
    else:
        source = re.sub(r"assert .*", "", source).replace("/GPU", "/CPU")
        traced = f"tf.function(lambda: exec({source!r}, {{}}), autograph=False).get_concrete_function()"
        source = f"import tensorflow as tf\nx = {traced}\nassert x.graph.get_operations()"
    # In a process of its own: one that loads all three frameworks may crash.
    script = Script(framework, f"{source}\nassert {{'x', 'q'}} & globals().keys()")
    outcome = shared_runner.run(script, Isolation.WARM, 120, Budget())
    assert outcome.passed, outcome.output
