"""Memory layouts that survive a change of shape.

Strides only fit one shape. To shrink a tensor and keep its layout, they are read as an order of axes, the
axes that are broadcast, and the gap that each axis leaves after the one inside it.
"""

from __future__ import annotations

Shape = tuple[int, ...]


def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    """Return strides without gaps, for `order` from the outermost axis to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def channels_last_order(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def axis_order(shape: Shape, strides: Shape) -> Shape:
    """Return axes from outermost to innermost. Axes of size 1 tie, so the well-known order is tried first."""
    rank = len(shape)
    if rank >= 3 and strides == dense_strides(shape, channels_last_order(rank)):
        return channels_last_order(rank)
    stored = [axis for axis in range(rank) if strides[axis]]
    by_stride = iter(sorted(stored, key=lambda axis: (-strides[axis], shape[axis] == 1)))
    return tuple(next(by_stride) if strides[axis] else axis for axis in range(rank))


def restrided(shape: Shape, strides: Shape, new_shape: Shape, keep_gaps: bool = True) -> Shape:
    """Return strides for `new_shape` with the same order, broadcast axes and gaps."""
    result, old_extent, new_extent = [0] * len(shape), 1, 1
    for axis in reversed(axis_order(shape, strides)):
        if strides[axis]:
            gap = strides[axis] - old_extent if keep_gaps else 0
            result[axis] = max(new_extent + gap, 1)
            old_extent = strides[axis] * max(shape[axis], 1)
            new_extent = result[axis] * max(new_shape[axis], 1)
    return tuple(result)


def span(shape: Shape, strides: Shape) -> int:
    """Return elements of storage from the first element to the last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
