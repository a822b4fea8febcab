"""What the words of an error are taken to say."""

import pytest

from minrepro.model.wording import Wording, wording_of


@pytest.mark.parametrize(
    ("title", "wording"),
    [
        ("AcceleratorError: CUDA error: operation not permitted when stream is capturing", Wording.DEVICE_CHECK),
        (
            "RuntimeError: Cannot call CUDAGeneratorImpl::current_seed during CUDA graph capture.",
            Wording.ARGUMENT_CHECK,
        ),
        ("JaxRuntimeError: INTERNAL: operation failed due to a previous error during capture", Wording.INTERNAL),
    ],
)
def test_a_broken_capture_is_a_check_only_if_the_user_began_it(title, wording):
    assert wording_of(title) is wording
