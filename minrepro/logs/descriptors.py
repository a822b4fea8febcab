"""cuDNN's descriptors, which PyTorch's dump and cuDNN's own logs each print in their way."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minrepro.logs.convolution import ConvolutionFacts
from minrepro.model.strides import Shape, channels_last_order, dense_strides

_DTYPES = {
    "HALF": "float16",
    "BFLOAT16": "bfloat16",
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "FP8_E4M3": "float8_e4m3fn",
    "FP8_E5M2": "float8_e5m2",
}


def dtype_named(text: str | None) -> str | None:
    name = (text or "").removeprefix("CUDNN_DATA_")
    return next((dtype for word, dtype in _DTYPES.items() if name.startswith(word)), None)


@dataclass(frozen=True)
class Descriptor:
    """What cuDNN was told about one tensor, as far as the log has it."""

    dtype: str | None = None
    shape: Shape | None = None
    strides: Shape | None = None
    channels_last: bool = False  # a filter has a format in place of strides

    @property
    def layout(self) -> Shape | None:
        if self.shape and len(self.shape) > 2 and self.channels_last:
            return dense_strides(self.shape, channels_last_order(len(self.shape)))
        fits = self.shape and self.strides and len(self.strides) == len(self.shape) and min(self.strides) > 0
        return self.strides if fits else None


def with_descriptors(operation: ConvolutionFacts, x: Descriptor, w: Descriptor, y: Descriptor) -> ConvolutionFacts:
    dtype = x.dtype or w.dtype or operation.dtype
    return replace(
        operation.with_shapes(x.shape, w.shape, y.shape),
        dtype=dtype,
        out_dtype=y.dtype if dtype and y.dtype != dtype else None,
        input_strides=x.layout,
        filter_strides=w.layout,
    )
