"""Adds the words of the installed frameworks' error messages to `minrepro/model/error_words.txt`.

Run it in each environment of interest. A CPU build lacks the messages of CUDA, cuDNN and NCCL.
"""

from __future__ import annotations

import ast
import importlib.util
import mmap
import re
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

WORDS = Path(__file__).parent.parent / "minrepro" / "model" / "error_words.txt"
PACKAGES = ("torch", "jax", "jaxlib", "jax_plugins", "flax", "tensorflow", "keras", "triton", "numpy", "nvidia")
LIBRARIES = re.compile(
    r"libtorch_(cpu|cuda|python)|libc10|libjax_common|xla_cuda_plugin|libtensorflow_(cc|framework)"
    r"|libcudart|libcudnn(_graph)?\.|libnccl\."
)
LEAST_MESSAGES = 2  # a word that only one message has may be a name

_TEXT = re.compile(rb"\0([ -~\n]{12,600})(?=\0)")
_SENTENCE = re.compile(r"[a-z]{2} [a-z]{2,} [a-z]")
_COMPLAINT = re.compile(
    r"(?i)error|fail|invalid|expect|must|cannot|can't|not |unable|support|require|should|only|got |illegal|exceed"
)
_STATUS = re.compile(r"(CUDA_ERROR|CU[A-Z]+_STATUS|cudaError|nccl[A-Z])\w+")
_WORD = re.compile(r"(?:[A-Z]+(?![a-z])|[A-Z]?[a-z]+)(?:\d{1,3}[a-z]{0,2}\b)?")


def _reports_an_error(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return bool(re.search(r"warn|_check|unimplemented", name))
    if isinstance(node, ast.Assign):
        return bool(re.search(r"msg|message", getattr(node.targets[0], "id", "")))
    return isinstance(node, ast.Raise | ast.Assert)


def _messages_in_source(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return
    for statement in filter(_reports_an_error, ast.walk(tree)):
        constants = (node.value for node in ast.walk(statement) if isinstance(node, ast.Constant))
        yield " ".join(value for value in constants if isinstance(value, str))


def _messages_in_library(path: Path) -> Iterator[str]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        texts = [text.decode() for text in _TEXT.findall(content)]
    for text in texts:
        if _STATUS.fullmatch(text) or (_SENTENCE.search(text) and _COMPLAINT.search(text)):
            yield text


def _messages() -> Iterator[str]:
    for spec in filter(None, map(importlib.util.find_spec, PACKAGES)):
        for folder in map(Path, spec.submodule_search_locations):
            for path in folder.rglob("*.py"):
                if not re.search(r"/tests?/|/testing/|/datasets/", str(path)):
                    yield from _messages_in_source(path)
            for path in folder.rglob("*.so*"):
                if LIBRARIES.search(path.name):
                    yield from _messages_in_library(path)


def main() -> None:
    warnings.simplefilter("ignore")
    counts = Counter(word for message in set(_messages()) for word in {w.lower() for w in _WORD.findall(message)})
    words = {word for word, count in counts.items() if count >= LEAST_MESSAGES}
    words.update(WORDS.read_text().split() if WORDS.exists() else ())
    WORDS.write_text(textwrap.fill(" ".join(sorted(words)), 120) + "\n")
    print(f"{len(words):,} words", file=sys.stderr)


if __name__ == "__main__":
    main()
