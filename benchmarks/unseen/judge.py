"""Judges one reproducer: `judge.py repro.py sample.json` prints its findings as JSON.

The framework is imported once, and each variant of the script runs in a fork.
"""

from __future__ import annotations

import ast
import copy
import importlib
import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

SECONDS_FOR_A_VARIANT = 60
MODULES = ("torch", "F", "jax", "jnp", "lax", "tf", "np", "os")
# These make an input or state its layout. They are no ops that a reducer could splice out.
MAKES_INPUT = re.compile(r"zeros|ones|full|rand|empty|tensor$|array|constant|fill|requires_grad_|clone|load|seed")


def error_of(tree: ast.Module, path: str, is_sound: bool = False) -> str:
    """Return the error that ends the script, or "" if it passes."""
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        signal.alarm(SECONDS_FOR_A_VARIANT)
        os.dup2(2, 1)
        try:
            if is_sound:
                sys.modules["kernel_library"].FAULT.clear()
            exec(compile(ast.fix_missing_locations(tree), path, "exec"), {"__file__": path})
        except BaseException as error:
            os.write(write, f"{type(error).__name__}: {error}".encode()[:4000])
        os._exit(0)
    os.close(write)
    with os.fdopen(read, errors="replace") as pipe:
        text = pipe.read()
    return f"status {status}" if (status := os.waitpid(pid, 0)[1]) else text


def gist(error: str) -> str:
    """Return the first line without its numbers, sizes and dtypes."""
    line = re.sub(r"\[[-\d, ]*\]|\([-\d, x]*\)|-?\d+(\.\d+)?(e[-+]?\d+)?", "#", error.strip().split("\n")[0])
    return re.sub(r"#([, x]+#)+", "#", line)


def is_same(error: str, sample: dict[str, str]) -> bool:
    return bool(error) and (sample["error"] in error or gist(error) == gist(sample["error"]))


class Spliced(ast.NodeTransformer):
    """Puts one node in the place of another."""

    def __init__(self, old: ast.AST, new: ast.AST | None) -> None:
        self.old, self.new = old, new

    def visit(self, node: ast.AST) -> ast.AST | None:
        return self.new if node is self.old else self.generic_visit(node)


def stand_ins(node: ast.AST) -> list[ast.AST | None]:
    """Return what a plain reducer would try in its place: nothing for a statement, an operand for a call."""
    if isinstance(node, ast.Assign | ast.Expr):
        return [] if "seed(" in ast.unparse(node) else [None]  # a seed keeps a random op the same for its reader
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if not isinstance(node, ast.Call) or MAKES_INPUT.search(ast.unparse(node.func).rpartition(".")[2]):
        return []
    receiver = node.func.value if isinstance(node.func, ast.Attribute) else None
    is_method = receiver is not None and ast.unparse(receiver).partition(".")[0] not in MODULES
    operands = [receiver] if is_method else node.args[:2]
    # `.sum().backward()` is one call to a reader, though a tensor of one element could do without the sum.
    return [] if is_method and ast.unparse(node).endswith(".sum()") else list(operands)


def variants(tree: ast.Module) -> Iterator[tuple[str, ast.Module]]:
    for position, original in enumerate(ast.walk(tree)):
        for choice in range(len(stand_ins(original))):
            variant = copy.deepcopy(tree)
            node = list(ast.walk(variant))[position]
            Spliced(node, stand_ins(node)[choice]).visit(variant)
            yield ast.unparse(original), variant


def main(path: str, sample_path: str) -> None:
    sample, tree = json.loads(Path(sample_path).read_text()), ast.parse(Path(path).read_text())
    del tree.body[0]  # the docstring
    importlib.import_module(sample["framework"])
    error, is_planted = error_of(tree, path), "fault" in sample

    def holds(variant: ast.Module) -> bool:
        return is_same(error_of(variant, path), sample) and not (is_planted and error_of(variant, path, True))

    findings = {
        "error": error,
        "same_error": is_same(error, sample),
        "passes_when_sound": is_planted and not error_of(tree, path, is_sound=True),
        "removable": next((text for text, variant in variants(tree) if holds(variant)), None),
    }
    print(json.dumps(findings))


if __name__ == "__main__":
    main(*sys.argv[1:])
