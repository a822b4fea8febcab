"""What is left of a message, and of a call's literals, in a file that is shared."""

import math

import pytest

from minrepro.model.coarsening import Coarsening
from minrepro.model.masking import Mask, could_be
from minrepro.model.program import Arg, Call

MASK = Mask(sizes=frozenset({30, 300}))
KEPT = [
    "mat1 and mat2 shapes cannot be multiplied (2x30 and 300x2)",
    "\"slow_conv2d_cpu\" not implemented for 'Half'",
    "CUDA error: an illegal memory access was encountered",
    "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
    "shape '[7, 11]' is invalid for input of size 300",
    "CUDA out of memory. Tried to allocate 19.53 GiB.",
    "Expected mha_graph.execute(handle).is_good() to be true",
    "cuBLAS call failed with status 13",
    "Expected 4-dimensional input, but got torch.float16",
]
PRIVATE = {
    "found invalid values:\ntensor([ 3.,  1.,\n  2.])": "3",
    "Received a label value of 7 which is outside the valid range. Label values: [0 3 1 2]": "3",
    "index 78051 is out of bounds for dimension 0 with size 30": "78051",
    "could not convert string: the patient Okafor has a cold [Op:StringToNumber]": "cold",
    "could not convert string to float: 'it is not good'": "good",
    "No such file or directory: '/data/train/input.csv'": "/data",
    "failed to open s3://models/private/weights now": "private",
    "failed to connect to node-7.cluster.internal:29500 after all": "cluster",
    "failed to connect to worker12 after all": "worker12",
    "failed to connect to 10.0.3.7 after all": "10.0",
    "failed to connect to [fe80::1ff:fe23:4567]:80 after all": "fe23",
    "the request was refused for user@host today": "user@",
    "INTERNAL: /srv/wardseven/kernels.cc:148: operation failed": "wardseven",
    "Field 1 in record 0 is not a valid float: no value [Op:DecodeCSV]": "no value",
    "the key k8Zq2Lm0xPw is not valid": "k8Zq",
    "the value 患者 is not valid": "患",
    'failed here\n  File "train.py", line 3, in step\n    x = input + weight\n': "weight",
}


@pytest.mark.parametrize("message", KEPT)
def test_a_frameworks_own_words_and_sizes_stay(message):
    assert MASK.text(message) == message


@pytest.mark.parametrize("message", PRIVATE)
def test_data_goes_and_the_error_is_still_recognised(message):
    masked = MASK.text(message)
    assert PRIVATE[message] not in masked
    assert could_be(masked, message)
    assert not any(could_be(masked, other) for other in KEPT)


def test_a_message_of_unknown_words_does_not_stand_for_any_error():
    masked = Mask().text("zorblax frobnicated")
    assert could_be(masked, "zorblax frobnicated")
    assert not could_be(masked, KEPT[0])


@pytest.mark.parametrize(
    ("target", "name", "value", "shared"),
    [
        ("torch.full", "fill_value", 184467.25, 100000.0),
        ("torch.Tensor.__mul__", None, -83, -10),
        ("torch.clamp", "max", 0.0371, 0.01),
        ("torch.Tensor.masked_fill", "value", -math.inf, -math.inf),
        ("torch.Tensor.masked_fill", "value", -65504.0, -65504.0),
        ("torch.Tensor.__mod__", None, 300, 300),
        ("torch.zeros", "size", (78051, 3), (78051, 3)),
        ("torch.nn.functional.dropout", "p", 0.15, 0.15),
        ("torch.nn.functional.interpolate", "scale_factor", 1.125, 1.125),
        ("torch.nn.functional.interpolate", "mode", "nearest-exact", "nearest-exact"),
        ("torch.einsum", "equation", "bhqd,bhkd->bhqk", "bhqd,bhkd->bhqk"),
        ("jax.lax.conv_general_dilated", "dimension_numbers", "NC0123", "NC0123"),
        ("torch._assert_async", "assert_msg", "no record of Okafor", ""),
    ],
)
def test_settings_stay_and_values_keep_only_their_magnitude(target, name, value, shared):
    assert Coarsening(MASK).call(Call(target, (Arg(name, value),))).args[0].value == shared


def test_the_number_that_failed_stays_too_large():
    call = Call("torch.full", (Arg("fill_value", 70000.0),))
    assert Coarsening(MASK).call(call, has_failed=True).args[0].value == 100000.0
