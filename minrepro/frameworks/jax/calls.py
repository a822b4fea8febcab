"""Which calls a script may make, and which it spells as operators."""

from __future__ import annotations

from minrepro.frameworks.vetting import is_listed
from minrepro.model.literals import Lambda
from minrepro.model.program import Call

OPERATORS = {"add": "+", "sub": "-", "mul": "*"}
DONATES = "donates"  # an option of a jit region: it may overwrite the operands that have its number among their levels
SHARD_MAP = "jax.shard_map"
DEVICE_PUT = "jax.device_put"
CONSTRAINT = "jax.lax.with_sharding_constraint"
_AROUND_OPS = (
    SHARD_MAP,
    *(f"jax.{name}" for name in ("device_put", "make_mesh", "sharding.NamedSharding", "sharding.PartitionSpec")),
    *(f"jax.lax.{name}" for name in ("scan", "while_loop", "with_sharding_constraint", "RaggedDotDimensionNumbers")),
)
KERNELS = "jax.experimental.pallas.ops."  # before the modules of the Pallas kernels that come with JAX
_NAMESPACES = (
    r"jax\.(lax|lax\.linalg|numpy|numpy\.linalg|numpy\.fft|nn|image|experimental\.rnn"
    r"|scipy\.(fft|linalg|ndimage|signal|special)"
    r"|experimental\.pallas\.ops\.gpu\.((decode_|paged_)?attention|layer_norm|rms_norm|softmax))"
)


def is_operation(call: Call) -> bool:
    if call.target == "jax.pure_callback":  # a Lambda is made of calls, each of which is vetted too
        return isinstance(call.get("callback"), Lambda)
    return call.target in _AROUND_OPS or is_listed(call, "jax", _NAMESPACES)


def is_placement(call: Call) -> bool:
    return call.target in (DEVICE_PUT, CONSTRAINT)
