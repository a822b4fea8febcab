"""Makes a failing Program smaller. Knows no framework.

A `Problem` holds the smallest failing Program so far. A pass is a plain function that proposes candidates to it.
`reduce` runs the passes until none of them finds anything.
"""

from __future__ import annotations

from minrepro.reduce import arguments, axes, calls, rank, settings, tensors, values
from minrepro.reduce.problem import Pass, Problem

# Those that remove most, or make later trials cheapest, come first.
PASSES: tuple[Pass, ...] = (
    calls.drop_calls,
    values.replace_data,
    axes.cap_axes,
    calls.unwrap_regions,
    arguments.reset_arguments,
    settings.reset_settings,
    tensors.reset_layouts,
    values.narrow_data,
    axes.shrink_axes,
    arguments.apply_op_rules,
    tensors.share_inputs,
    tensors.drop_gradients,
    rank.lower_rank,
    arguments.shorten_lists,
    arguments.use_scalars,
    arguments.simplify_literals,
    tensors.reset_dtypes,
    tensors.move_to_cpu,
    values.simplify_values,
    settings.shrink_ballast,
    settings.drop_variables,
)


def reduce(problem: Problem, passes: tuple[Pass, ...] = PASSES) -> None:
    idle, turn = 0, 0
    while idle < len(passes):
        accepted = len(problem.history)
        problem.coming_passes = (*passes[turn:], *passes[:turn])
        passes[turn](problem)
        idle = 0 if len(problem.history) > accepted else idle + 1
        turn = (turn + 1) % len(passes)
