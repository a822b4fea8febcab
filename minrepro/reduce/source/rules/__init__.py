"""The rules that propose edits to a script. An edit need not keep its meaning: trials say whether it kept the bug."""

from minrepro.reduce.source.rules import classes, deletions, inlining, libraries, numbers, signatures, values
from minrepro.reduce.source.rules.proposal import Rule

RULES: tuple[Rule, ...] = (
    deletions.drop_statements,
    deletions.drop_items,
    deletions.drop_clauses,
    values.take_operands,
    values.sum_operands,
    values.use_stand_ins,
    inlining.hoist_blocks,
    inlining.inline_variables,
    inlining.inline_functions,
    inlining.as_lambda,
    inlining.spread_arguments,
    signatures.drop_parameters,
    signatures.pass_inner_value,
    classes.flatten_classes,
    classes.use_one_layer,
    classes.feed_one_layer,
    libraries.use_framework_names,
    libraries.use_inner_calls,
    libraries.merge_imports,
    numbers.lower_numbers,
    numbers.round_numbers,
    numbers.level_lists,
)
