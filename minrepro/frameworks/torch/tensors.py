"""The expression that makes a torch tensor of a given layout and values."""

from __future__ import annotations

from dataclasses import replace

from minrepro.frameworks.spelling import number_text, quoted, tuple_text
from minrepro.model.strides import Shape, axis_order, dense_strides, restrided
from minrepro.model.tensor import INFERENCE, Tensor

MEMORY_FORMATS = {4: "torch.channels_last", 5: "torch.channels_last_3d"}
_FORMS = {
    "sparse_coo": "to_sparse",
    "sparse_csr": "to_sparse_csr",
    "sparse_csc": "to_sparse_csc",
    "mkldnn": "to_mkldnn",
}


def _listed(sizes: Shape) -> str:
    return ", ".join(map(str, sizes)) or "()"


def _memory_format(tensor: Tensor) -> str | None:
    return MEMORY_FORMATS.get(tensor.rank) if tensor.is_channels_last else None


def _view(tensor: Tensor) -> tuple[Shape, str]:
    """Return the shape to allocate, and the calls that turn it into the tensor."""
    shape, strides = tensor.shape, tensor.strides or dense_strides(tensor.shape)
    if tensor.offset or strides != restrided(shape, strides, shape, keep_gaps=False):
        if tensor.strides is None:
            return (tensor.storage_elements,), f"[{tensor.offset}:].view({_listed(shape)})"
        offset = f", {tensor.offset}" if tensor.offset else ""
        return (tensor.storage_elements,), f".as_strided({tuple_text(shape)}, {tuple_text(strides)}{offset})"
    if tensor.strides is None:
        return shape, ""
    if memory_format := _memory_format(tensor):
        return shape, f".to(memory_format={memory_format})"
    order = axis_order(shape, strides)
    moved = [axis for position, axis in enumerate(order) if axis != position]
    view = f".permute({_listed(tuple(order.index(axis) for axis in range(len(order))))})" if moved else ""
    view = f".transpose({moved[1]}, {moved[0]})" if len(moved) == 2 else view
    view += f".expand({_listed(shape)})" if 0 in strides else ""
    return tuple(shape[axis] if strides[axis] else 1 for axis in order), view


def _factory(tensor: Tensor, sizes: str, size_tuple: str, options: list[str]) -> str:
    values = tensor.values
    rest = "".join(f", {option}" for option in options)
    if values.kind == "constant":
        return f"torch.full({size_tuple}, {number_text(tensor.constant)}{rest})"
    if values.is_random and not tensor.is_float:
        return f"torch.randint({max(int(values.number), 2)}, {size_tuple}{rest})"
    if values.is_random and tensor.item_bytes == 1:  # no kernel draws a float of one byte
        others = [option for option in options if not option.startswith("dtype=")]
        return f"{_factory(replace(tensor, dtype='float32'), sizes, size_tuple, others)}.to(torch.{tensor.dtype})"
    name = {"normal": "randn", "uniform": "rand", "data": "empty"}.get(values.kind, values.kind)
    scale = f".mul({number_text(values.number)})" if values.is_random and values.number != 1 else ""
    return f"torch.{name}({sizes}{rest}){scale}"


def _options(tensor: Tensor, moved_to: str | None, default_dtype: str) -> list[str]:
    options = [] if tensor.dtype == default_dtype else [f"dtype=torch.{tensor.dtype}"]
    return options + ([] if tensor.device == "cpu" or moved_to else [f"device={quoted(tensor.device)}"])


def following(tensor: Tensor, source: str, moved_to: str | None, default_dtype: str = "float32") -> str:
    """Return a gradient: in its own layout, but of whatever shape `source` has."""
    kind, memory_format = tensor.values.kind, _memory_format(tensor)
    if moved_to is None and (tensor.strides is None or memory_format) and kind in ("zeros", "ones", "normal"):
        option = f", memory_format={memory_format}" if memory_format else ""
        return f"torch.{'randn' if kind == 'normal' else kind}_like({source}{option})"
    fill = (
        ".normal_()"
        if tensor.values.is_random
        else f".fill_({number_text(0 if kind == 'zeros' else tensor.values.number)})"
    )
    order = f", {tuple_text(axis_order(tensor.shape, tensor.strides))}" if tensor.strides else ""
    options = "".join(f", {option}" for option in _options(tensor, moved_to, default_dtype))
    made = f"torch.empty{'_permuted' if order else ''}({source}.shape{order}{options}){fill}"
    return made + (f".to({moved_to})" if moved_to else "")


def standalone(tensor: Tensor, data: str | None, moved_to: str | None, default_dtype: str = "float32") -> str:
    """With `moved_to`, it is made on the CPU and moved, so that random values are the same on every device."""
    move = f".to({moved_to})" if moved_to else ""
    options = _options(tensor, moved_to, default_dtype)
    if data is not None and (tensor.strides is None or 0 in tensor.strides) and not tensor.offset:
        options = [option for option in options if option != "dtype=torch.int64"]
        text = f"torch.tensor({', '.join([data, *options])}){move}"
    else:
        shape, view = _view(tensor)
        view += f".copy_(torch.tensor({data}))" if data is not None else ""
        text = _factory(tensor, _listed(shape), tuple_text(shape), options) + move + view
    text += f".{_FORMS[tensor.form]}()" if tensor.form in _FORMS else ""
    if tensor.requires_grad and tensor.is_float:
        is_one_call = data is None and ")." not in text and ")[" not in text
        text = f"{text[:-1]}, requires_grad=True)" if is_one_call else f"{text}.requires_grad_()"
        text += "" if tensor.leaf else ".clone()"
    return f"torch.inference_mode()(lambda: {text})()" if tensor.form == INFERENCE else text
