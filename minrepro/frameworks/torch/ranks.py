"""Programs for several ranks: one collective for each, a script that starts them, and the same with fewer of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from minrepro.frameworks.base import ProgramGuess
from minrepro.frameworks.spelling import indented
from minrepro.frameworks.writer import Writer
from minrepro.model.guess import Guess
from minrepro.model.literals import Ref, Value
from minrepro.model.program import MAX_WORLD_SIZE, Arg, Call, Program, Region
from minrepro.model.ranks import Collective, conflict
from minrepro.model.recording import Recording
from minrepro.model.tensor import Tensor
from minrepro.probe.layout import COLLECTIVE_NAMES, DDP_BACKWARD, DDP_FORWARD, DDP_INIT, EXIT

ONLY = "ranks"  # the kind of region, and its one option, for calls that not all ranks make
TIMEOUT_S = 3
_PREFIX = "torch.distributed."
_DDP = "torch.nn.parallel.DistributedDataParallel"
_ROOTS = ("src", "dst")
# The one tensor that holds a part for each rank.
_WHOLES = {"all_gather": "output_tensor", "gather": "gather_tensor", "reduce_scatter": "input"}


def is_collective(call: Call) -> bool:
    return call.target == _PREFIX + call.name and call.name in (*COLLECTIVE_NAMES, DDP_INIT, DDP_FORWARD, DDP_BACKWARD)


def _numbers(value: Value) -> tuple[int, ...]:
    return tuple(item for item in value if type(item) is int) if isinstance(value, tuple) else ()


def _makers(call: Call, world_size: int) -> tuple[int, ...]:
    return next((_numbers(r.get(ONLY)) for r in call.regions if r.kind == ONLY), tuple(range(world_size)))


def _made_by(call: Call, ranks: Sequence[int], world_size: int) -> Call:
    return replace(call, regions=() if len(ranks) == world_size else (Region(ONLY, (Arg(ONLY, tuple(ranks)),)),))


def _program(made: Mapping[int, Collective], world_size: int) -> Program:
    """Tensors of one description are one input, so ranks that do the same share a call."""
    inputs: dict[str, Tensor] = {}
    makers: dict[Call, list[int]] = defaultdict(list)
    for rank, each in sorted(made.items()):
        tensors = [replace(tensor, device="cpu", offset=0, leaf=True) for tensor in each.operands]
        inputs.update((repr(tensor), tensor) for tensor in tensors)
        call = each.call.substituted({str(index): Ref(repr(tensor)) for index, tensor in enumerate(tensors)})
        if each.members is not None:
            call = replace(call, args=(*call.args, Arg.option("group", each.members)))
        if call.name != EXIT:
            makers[call].append(rank)
    calls = tuple(_made_by(call, ranks, world_size) for call, ranks in makers.items())
    return Program(inputs, calls, world_size=world_size)


def with_only(program: Program, kept: Sequence[int]) -> Program | None:
    """Return the program for these of its ranks, numbered from 0 again. None if a call names another."""
    new, before, inputs = {rank: index for index, rank in enumerate(kept)}, program.world_size, dict(program.inputs)
    calls = []
    for call in program.calls:
        makers = [new[rank] for rank in _makers(call, before) if rank in new]
        if not makers:
            continue
        members = _numbers(call.get("group")) or tuple(range(before))
        values: dict[str, Value] = {"group": tuple(new[rank] for rank in members if rank in new)}
        for arg in call.args:
            name, value = arg.name or "", arg.value
            if name in _ROOTS:
                if value not in new:
                    return None
                values[name] = new[value]  # type: ignore[index]
            elif name not in ("group", "weights") and isinstance(value, tuple) and len(value) == len(members):
                values[name] = tuple(item for item, rank in zip(value, members) if rank in new)
            elif isinstance(value, Ref) and name == _WHOLES.get(
                call.name.removesuffix("_tensor").removesuffix("_into").removesuffix("_single")
            ):
                tensor = inputs[value.name]
                first = [size * len(new.keys() & members) // len(members) for size in tensor.shape[:1]]
                values[name] = Ref(f"{value.name}/{len(kept)}")
                inputs[f"{value.name}/{len(kept)}"] = tensor.resized((*first, *tensor.shape[1:]))
        calls.append(_made_by(call.with_values(**values), makers, len(kept)))
    return replace(program, inputs=inputs, world_size=len(kept)).with_calls(calls) if calls else None


def fewer_ranks(program: Program) -> Iterator[Program | None]:
    for dropped in reversed(range(program.world_size) if program.world_size > 1 else ()):
        yield with_only(program, [rank for rank in range(program.world_size) if rank != dropped])


def in_unison(program: Program) -> Program:
    return program.with_calls([replace(program.calls[0], regions=())])


def _telling_ranks(program: Program, made: Mapping[int, Collective]) -> list[int]:
    """Return one rank for each different call, one that makes none, and those that these name."""
    makers = [_makers(call, program.world_size) for call in program.calls]
    idle = [rank for rank in made if not any(rank in each for each in makers)]
    roots = (root for call in program.calls for name in _ROOTS if type(root := call.get(name)) is int)
    return sorted({*(each[0] for each in makers), *idle[:1], *roots})


def guesses(recording: Recording) -> Iterator[ProgramGuess]:
    """Gloo on the CPU stands in for any back end, since it needs no GPU and a hang in it harms none."""
    own = next((rank for rank in recording.ranks if rank.rank == (recording.rank or 0)), None)
    waiting = own.waits_in if own else None
    is_own_fault = waiting is not None and waiting.call.name != DDP_BACKWARD
    made = conflict(recording.ranks) if recording.culprit is None or waiting else {}
    if not made and is_own_fault and all(rank.waits_in or rank.has_left for rank in recording.ranks):
        made = {rank.rank: rank.waits_in or rank.collectives[-1] for rank in recording.ranks}
    if made:
        program = _program(made, recording.ranks[0].world_size)
        if "timed out" in recording.failure.message.lower():
            program = replace(program, settings={"timeout": TIMEOUT_S})
        worlds = [_telling_ranks(program, made), list(made)[:2], list(made), list(range(program.world_size))]
        for kept in (kept for kept in worlds if 1 < len(kept) <= MAX_WORLD_SIZE):
            if smaller := with_only(program, kept):
                yield Guess(f"the collectives of {len(kept)} ranks, over gloo", smaller)
    if (
        own
        and waiting
        and is_own_fault
        and (alone := with_only(_program({own.rank: waiting}, own.world_size), [own.rank]))
    ):
        yield Guess("the collective on one rank, over gloo", alone)
        if "nccl" in waiting.backend:
            on_gpu = alone.map_inputs(lambda tensor: replace(tensor, device="cuda"))
            yield Guess("the collective on one rank, over NCCL", replace(on_gpu, settings={"nccl": True}))


def header(writer: Writer, region: Region) -> str:
    ranks = _numbers(region.get(ONLY))
    return f"if rank == {ranks[0]}" if len(ranks) == 1 else f"if rank in {writer.literal(ranks)}"


def call_text(writer: Writer, call: Call) -> str:
    """All ranks make a group or a model together, before any of them goes its own way."""
    members = _numbers(call.get("group"))
    group = [writer.defined("group", f"dist.new_group({list(members)})")] if members else []
    arguments = writer.arguments(call.without("group").args)
    if call.name in COLLECTIVE_NAMES:
        text = f"dist.{call.name}({', '.join(filter(None, [arguments, *(f'group={name}' for name in group)]))})"
        return f"{text}.wait()" if call.name in ("isend", "irecv") else text
    over = "".join(f", process_group={name}" for name in group)
    if call.name == DDP_INIT:
        return f"{_DDP}(torch.nn.ParameterList({arguments}){over})"
    has_buffers = any(each.name == DDP_FORWARD for each in writer.program.calls)
    layer, batch = ("BatchNorm1d(1)", "2, 1") if has_buffers else ("Linear(1, 1)", "1")
    forward = f"{writer.defined('model', f'{_DDP}(torch.nn.{layer}{over})')}(torch.ones({batch}))"
    return forward if call.name == DDP_FORWARD else f"{forward}{'.sum()' if has_buffers else ''}.backward()"


def launched(program: Program, work: list[str]) -> list[str]:
    """The ranks are forked, since each that was spawned would import torch again."""
    backend = "nccl" if program.settings.get("nccl") else "gloo"
    if (size := program.world_size) == 1:
        return [f'dist.init_process_group("{backend}", store=dist.HashStore(), rank=0, world_size=1)', *work]
    start = f'dist.init_process_group("gloo", "file://" + store, rank=rank, world_size={size}'
    if program.settings.get("timeout"):
        return _until_one_times_out(program, start, work)
    return [
        "def worker(rank, store):",
        *indented([f"{start})", *work]),
        "",
        f'torch.multiprocessing.start_processes(worker, (tempfile.mktemp(),), {size}, start_method="fork")',
    ]


def _until_one_times_out(program: Program, start: str, work: list[str]) -> list[str]:
    """Run the one rank that has a short timeout in the main process.

    The others fail as soon as it gives up, and a launcher would report whichever rank happens to end first.
    """
    waiting = _makers(program.calls[0], program.world_size)[0]
    others = [rank for rank in range(program.world_size) if rank != waiting]
    options = f'nprocs={len(others)}, join=False, daemon=True, start_method="fork"'
    return [
        "def worker(rank, seconds):",
        *indented([f"{start}, timeout=timedelta(seconds=seconds))", *work]),
        "",
        "store = tempfile.mktemp()",
        f"torch.multiprocessing.start_processes(lambda i: worker({others}[i], 60), {options})",
        f"worker({waiting}, {TIMEOUT_S})",
    ]
