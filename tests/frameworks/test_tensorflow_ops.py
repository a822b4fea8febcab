"""Failures in TensorFlow ops that have no rule."""

import pytest
from helpers import FIXTURES


@pytest.mark.parametrize(
    ("name", "call", "phase", "elements", "error"),
    [
        pytest.param(
            "pool_gradient",
            "tf.raw_ops.MaxPoolGrad(",
            "backward",
            1,
            "not yet supported on the depth dimension",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "traced_concat",
            "tf.function(lambda x, y: tf.concat(",
            "trace",
            3,
            "in both shapes must be equal",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "keras_labels",
            "tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(",
            "run",
            2,
            "outside the valid range",
            marks=pytest.mark.slow,
        ),
        pytest.param("embedding", "tf.raw_ops.GatherV2(", "forward", 2, "is not in [0, 1)", marks=pytest.mark.slow),
        pytest.param("compiled_resize", "jit_compile=True", "run", 1, "unsupported operations", marks=pytest.mark.slow),
        pytest.param("check_abort", "tf.raw_ops.LRNGrad(", "run", 2, "Check failed", marks=pytest.mark.slow),
    ],
)
def test_reduces(name, call, phase, elements, error, reduce_op):
    reduced = reduce_op(FIXTURES / "scripts" / "tensorflow" / f"{name}.py")
    assert call in reduced.code
    assert reduced.size.ops == 1
    assert reduced.size.elements <= elements
    assert reduced.failure.phase == phase
    assert reduced.failure.location.startswith(f"{name}.py:")
    assert error in reduced.error


def test_nan_past_a_mask_inside_a_function(reduce_op):
    source = """
        import tensorflow as tf
        w = tf.Variable(tf.eye(4))

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                scores = tf.nn.softmax(tf.where(x > 0, x @ w, float("-inf")))
                loss = tf.reduce_sum(tf.math.log(scores - 0.5))
            w.assign_sub(tape.gradient(loss, w))

        step(tf.linalg.band_part(tf.ones((4, 4)), -1, 0))
    """
    reduced = reduce_op(source, nan=True)
    assert (reduced.failure.op, reduced.size.elements) == ("log", 1)
    assert reduced.error == "AssertionError: the result has a NaN"


@pytest.mark.slow
def test_a_keras_layer_that_fails_while_it_is_traced(reduce_op):
    source = """
        import numpy as np
        from tensorflow import keras
        model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(4, 5)])
        model.predict(np.ones((8, 3, 3, 3), "f"))
    """
    reduced = reduce_op(source)
    assert "tf.nn.conv" in reduced.code and reduced.size.elements <= 3


@pytest.mark.slow
def test_an_op_with_a_list_of_words_among_its_attributes(reduce_op):
    source = """
        import tensorflow as tf
        tf.function(lambda x: x.to_tensor() * 2, jit_compile=True)(tf.ragged.constant([[1.0, 2.0], [3.0]]))
    """
    assert 'row_partition_types=["ROW_SPLITS"]' in reduce_op(source).code
