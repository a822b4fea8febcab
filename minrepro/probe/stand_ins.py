"""Source text that can take the place of a value: an equal literal, or a fresh tensor of the same shape.

None of the user's own code is called, and no device is waited for.
"""

from __future__ import annotations

import collections
import contextlib
import math
import pathlib
import sys
from typing import AbstractSet, Any, Iterator

from .scene import is_a

_MAX_ITEMS = 64
_MAX_DEPTH = 4
_MAX_TEXT = 200
_MAX_SPELT_ELEMENTS = 8
_MAX_READ_ELEMENTS = 1 << 24
_ARRAY_MODULES = (("jax", "jnp"), ("jaxlib", "jnp"), ("tensorflow", "tf"), ("numpy", "np"))
_NAMESPACES = (("argparse", "Namespace"), ("types", "SimpleNamespace"))
_CONFIG_LIBRARIES = ("omegaconf", "ml_collections", "yacs", "easydict", "munch")


def _packages(value: Any) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in type(value).__mro__}


def _array_module(value: Any) -> str | None:
    """Return the usual name of the module that makes such arrays, or None if this is no array."""
    if is_a(value, "torch", "Tensor"):
        return "torch"
    packages = _packages(value)
    module = next((name for package, name in _ARRAY_MODULES if package in packages), None)
    return module if module and hasattr(value, "shape") and hasattr(value, "dtype") else None


def fields_of(value: Any) -> dict[str, Any]:
    """Return the attributes that an object holds itself, with the layers of a PyTorch module."""
    if str(type(value).__module__).partition(".")[0] in _CONFIG_LIBRARIES and hasattr(value, "items"):
        return dict(value.items())
    try:
        own = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
    return {**own, **own["_modules"]} if is_a(value, "torch.nn", "Module") else own


@contextlib.contextmanager
def unseen_by_torch() -> Iterator[None]:
    """Keep what is read of tensors from every mode, the tracer's and the script's."""
    with contextlib.ExitStack() as stack:
        if hasattr(sys.modules.get("torch"), "Tensor"):
            stack.enter_context(sys.modules["torch"]._C.DisableTorchFunction())
            stack.enter_context(sys.modules["torch"]._C._DisableTorchDispatch())
        yield


def _values_if_ready(value: Any, module: str) -> Any:
    """Return the values as a numpy array, or raise. A device that is still at work may never finish."""
    if not 0 < math.prod(value.shape) <= _MAX_READ_ELEMENTS:
        raise ValueError("too large")
    if module == "torch":
        cuda = sys.modules["torch"].cuda
        if value.is_cuda and (cuda.is_current_stream_capturing() or not cuda.current_stream(value.device).query()):
            raise ValueError("not ready")
        on_cpu = value.detach().cpu()
        return (on_cpu.float() if on_cpu.is_floating_point() else on_cpu).numpy()
    if module == "jnp" and not value.is_ready():
        raise ValueError("not ready")
    array = sys.modules["numpy"].asarray(value)
    return array.astype("float32") if "float" in array.dtype.name else array


class _Array:
    """Spells arrays of one shape, dtype and device."""

    def __init__(self, value: Any, module: str) -> None:
        self._value = value
        self._module = module
        self._shape = tuple(int(size) for size in value.shape)
        self._dtype = str(value.dtype).rpartition(".")[2] if module == "torch" else value.dtype.name
        self._is_float = "float" in self._dtype or "complex" in self._dtype
        if not self._dtype.isidentifier() or self._dtype.startswith(("str", "object", "bytes", "void", "date")):
            raise TypeError(self._dtype)

    def _options(self) -> list[str]:
        if self._module != "torch":
            usual = "float64" if self._module == "np" else "float32"
            return [] if self._dtype == usual else [f"dtype={self._dtype!r}"]
        options = [] if self._dtype == "float32" else [f"dtype=torch.{self._dtype}"]
        if self._value.device.type != "cpu":
            options.append(f"device={self._value.device.type!r}")
        if self._value.requires_grad:
            options.append("requires_grad=True")
        return options

    def _made_by(self, function: str, *arguments: object) -> str:
        text = f"{self._module}.{function}({', '.join([*map(repr, arguments), *self._options()])})"
        if self._module == "torch" and not self._value.is_contiguous():
            for name in ("channels_last", "channels_last_3d"):
                if self._value.is_contiguous(memory_format=getattr(sys.modules["torch"], name)):
                    return f"{text}.to(memory_format=torch.{name})"
        return text

    def _sizes(self) -> tuple[object, ...]:
        return self._shape if self._module == "torch" and self._shape else (self._shape,)

    def plain(self) -> str:
        return self._made_by("ones" if self._is_float or self._dtype == "bool" else "zeros", *self._sizes())

    def _random(self, scale: float, least: float | None) -> str:
        """Spell normal values, or uniform ones from `least` on. The generator is seeded, so every run gets the same."""
        generator = "np.random.default_rng(0)"
        if least is None:
            values = f"{generator}.normal(0, {scale:.2g}, {self._shape})"
        else:
            values = f"{generator}.uniform({least:.2g}, {scale:.2g}, {self._shape})"
        if self._module == "np":
            return f"{values}.astype({self._dtype!r})"
        dtype = f"torch.{self._dtype}" if self._module == "torch" else repr(self._dtype)
        options = [f"dtype={dtype}", *(option for option in self._options() if not option.startswith("dtype"))]
        return f"{self._module}.{self._constructor()}({', '.join([values, *options])})"

    def _constructor(self) -> str:
        return {"torch": "tensor", "tf": "constant"}.get(self._module, "array")

    def alike(self) -> str:
        """Spell values in the range of these: the very ones of a tiny array, and the most extreme of whole numbers."""
        values = _values_if_ready(self._value, self._module)
        least, most = values.min().item(), values.max().item()
        if not math.isfinite(least + most):
            return self.plain()
        if values.size <= _MAX_SPELT_ELEMENTS:
            return self._made_by(self._constructor(), values.tolist())
        if self._is_float and least != most:
            return self._random(most, least) if least >= 0 else self._random(float(values.std()), None)
        extreme = least if least < 0 and -least > most else most
        if self._module == "tf":
            return f"tf.constant({extreme!r}, {self._dtype!r}, {self._shape})"
        return self._made_by("full", self._shape, extreme)

    @property
    def is_plain_data(self) -> bool:
        """Whether a fresh array is as good: this one is no weight, and has no history, sharding or odd layout."""
        value = self._value
        if self._module == "torch":
            torch = sys.modules["torch"]
            is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)
            return type(value) is torch.Tensor and value.grad_fn is None and value.is_contiguous() and not is_wrapped
        if self._module == "jnp":
            return "Tracer" not in type(value).__name__ and type(value.sharding).__name__ == "SingleDeviceSharding"
        return self._module == "np" or type(value).__name__ == "EagerTensor"


class Speller:
    """Spells one value. `names` are the attributes worth keeping of an object that only holds settings.

    Afterwards, `is_faithful` says whether the text stands for all that the value is, apart from its numbers.
    """

    def __init__(self, names: AbstractSet[str] = frozenset(), with_values: bool = False) -> None:
        self._names = names
        self._with_values = with_values
        self.is_faithful = True

    def text(self, value: Any) -> str | None:
        try:
            return self._spelt(value, _MAX_DEPTH)
        except Exception:  # a symbolic size, a deleted buffer, or simply no spelling
            return None

    def _array(self, value: Any, module: str) -> str:
        if module == "jnp" and str(value.dtype).startswith("key<"):
            key = "jax.random.key(0)"
            return f"jax.random.split({key}, {tuple(value.shape)})" if value.shape else key
        array = _Array(value, module)
        self.is_faithful &= array.is_plain_data
        if self._with_values:
            with contextlib.suppress(Exception):
                return array.alike()
        return array.plain()

    def _entries(self, entries: dict[Any, Any], depth: int) -> dict[Any, str]:
        """Spell the entries that can be spelt. A batch often carries file names or objects that the step ignores."""
        spelt = {}
        for key, item in entries.items():
            try:
                spelt[key] = self._spelt(item, depth - 1)
            except Exception:
                self.is_faithful = False
        if entries and not spelt:
            raise TypeError("no entry has a spelling")
        return spelt

    def _container(self, value: Any, depth: int) -> str:
        kind = type(value)
        is_settings = any(is_a(value, *each) for each in _NAMESPACES) or _packages(value) & {*_CONFIG_LIBRARIES}
        if is_settings:
            fields = {name: item for name, item in fields_of(value).items() if name in self._names}
            arguments = (f"{name}={text}" for name, text in self._entries(fields, depth).items())
            return f"SimpleNamespace({', '.join(arguments)})"
        if issubclass(kind, collections.UserDict):
            self.is_faithful = False  # it has methods too
            return self._container(fields_of(value)["data"], depth)
        if issubclass(kind, dict) and dict.__len__(value) <= _MAX_ITEMS:
            self.is_faithful &= kind in (dict, collections.OrderedDict)
            entries = self._entries(dict(dict.items(value)), depth)
            return "{" + ", ".join(f"{self._spelt(key, 1)}: {text}" for key, text in entries.items()) + "}"
        sequence: Any = next((base for base in (tuple, list) if issubclass(kind, base)), None)
        if sequence is None or sequence.__len__(value) > _MAX_ITEMS:
            raise TypeError(kind)
        self.is_faithful &= kind is sequence or is_a(value, "torch", "Size")
        items = "".join(f"{self._spelt(item, depth - 1)}, " for item in sequence.__iter__(value))
        return f"[{items}]" if sequence is list else f"({items})"

    def _spelt(self, value: Any, depth: int) -> str:
        kind = type(value)
        if value is None or kind in (bool, int) or (kind is str and len(value) <= _MAX_TEXT):
            return repr(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float({str(value)!r})"
        if kind is pathlib.PosixPath:
            return f"Path({str(value)!r})"
        if is_a(value, "torch", "device"):
            return f"torch.device({value.type!r})"
        if is_a(value, "torch", "dtype"):
            return str(value)
        if is_a(value, "numpy", "number") or is_a(value, "numpy", "bool_"):
            return self._spelt(value.item(), depth)
        if module := _array_module(value):
            return self._array(value, module)
        if not depth:
            raise TypeError("nested too deeply")
        return self._container(value, depth)
