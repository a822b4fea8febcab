"""Process groups for a script that has no launcher."""

from __future__ import annotations

import ast
import re

from minrepro.reduce.source.text import after_imports, completed, with_preamble
from minrepro.reduce.source.tree import Tree, code, last_name

RANK_NAMES = ("rank", "store")  # the text of a script with several ranks may read these
_MEETING_PLACE = re.compile(r"(store|init_method)=(?!None)")
_SETS_ADDRESS = re.compile(r"os\.environ(\[|\.setdefault\()'MASTER_(ADDR|PORT)'")
_FAKE_IMPORT = "from torch.testing._internal.distributed.fake_pg import FakeStore"


def _with_rendezvous(text: str, arguments: str, backend: str | None = None) -> str | None:
    """Return the script with other arguments to `init_process_group`, or None if it does not call that itself."""
    tree = Tree(text)
    edit = {}
    for call in (each for each in tree.find(ast.Call) if last_name(each.func) == "init_process_group"):
        named = [keyword.value for keyword in call.keywords if keyword.arg == "backend"]
        own_backend = [code(each) for each in (*call.args[:1], *named)]
        edit[call] = f"{code(call.func)}({', '.join([*([backend] if backend else own_backend), arguments])})"
    if not edit:
        return None
    settings = (each for each in tree.find(ast.stmt) if _SETS_ADDRESS.match(code(each)))
    return tree.edited({**edit, **dict.fromkeys(settings)})


def relies_on_launcher(text: str) -> bool:
    """Return whether the script starts a process group without saying how its members meet."""
    lines = (line for line in text.splitlines() if "init_process_group(" in line)
    return not all("rank=" in line and "world_size=" in line and _MEETING_PLACE.search(line) for line in lines)


def as_group_of_one(text: str) -> str:
    alone = _with_rendezvous(text, "store=torch.distributed.HashStore(), rank=0, world_size=1")
    return text if alone is None else completed(alone) or alone


def as_one_of_many(text: str, world_size: int) -> str | None:
    return _with_rendezvous(text, f"init_method=store, rank=rank, world_size={world_size}")


def with_socketless_group(text: str) -> str | None:
    """Return the script with PyTorch's fake back end, whose collectives do nothing. With one rank, that is right."""
    fake = _with_rendezvous(text, "store=FakeStore(), rank=0, world_size=1", "'fake'")
    return fake and with_preamble(fake, [_FAKE_IMPORT])


def with_launcher(text: str, world_size: int) -> str:
    """Return the script that runs this text on each of several ranks."""
    head, body = after_imports(text)
    imports = dict.fromkeys([*head, "import tempfile", "import torch"])
    start = (
        f"torch.multiprocessing.start_processes(main, (f'file://{{folder}}/store',), {world_size}, start_method='fork')"
    )
    lines = [
        *imports,
        "def main(rank, store):",
        *(f"    {line}" for line in body or ["pass"]),
        "with tempfile.TemporaryDirectory() as folder:",
        f"    {start}",
    ]
    return "\n".join(lines) + "\n"
