"""An FX graph as JSON, finished or not. Its higher-order ops become the public calls that made them."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch

from ..locations import format_line, is_own
from ..protocol import RegionDescription, TensorDescription
from .lists import Listed, blanking_for
from .signatures import bind, is_importable, target_of
from .tensors import constant

_FLEX = "torch.nn.attention.flex_attention"
_SCORE_PARAMETERS = ("score", "batch", "head", "row", "column")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNKNOWN_SIZE = 2  # for one that depends on values


def _number(value: Any) -> Any:
    """int() of a symbolic size would add a guard."""
    if not isinstance(value, _SYMBOLIC):
        return value
    hint = value.node.hint
    kind = {torch.SymInt: int, torch.SymFloat: float}.get(type(value), bool)
    return kind(_UNKNOWN_SIZE if hint is None else hint)


def example_of(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def describe(tensor: Any) -> TensorDescription:
    return {
        "shape": [_number(size) for size in tensor.shape],
        "strides": [_number(stride) for stride in tensor.stride()] if tensor.layout is torch.strided else None,
        "dtype": str(tensor.dtype).rpartition(".")[2],
        "device": tensor.device.type,
        "requires_grad": tensor.requires_grad,
        "leaf": tensor.is_leaf,
        "dynamic": [
            axis for axis, size in enumerate(tensor.shape) if type(size) is not int and size.node.expr.free_symbols
        ],
    }


def _location(node: Any) -> str | None:
    lines = [
        (name, int(line)) for name, line in re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    ]
    return format_line(next((line for line in lines[::-1] if is_own(line[0])), None))


def _argument(name: str, value: Any, **options: Any) -> dict[str, Any]:
    return {"name": name, "value": value, **options}


def _option(name: str, value: Any, default: Any = None) -> dict[str, Any]:
    return _argument(name, value, keyword=True, default=default)


class Encoder:
    """Encodes one graph. `modules` holds what its `get_attr` nodes name."""

    def __init__(self, modules: Any) -> None:
        self._modules = modules
        self.tensors: dict[str, TensorDescription] = {}
        self.calls: list[dict[str, Any]] = []
        self._regions: list[RegionDescription] = []
        self._names: dict[Any, Any] = {}  # node -> the JSON that stands for it

    def _describe(self, tensor: Any) -> TensorDescription:
        return describe(tensor)

    def _function(self, node: Any) -> Any:
        if node.op == "call_method":
            return getattr(torch.Tensor, node.target, None)
        if getattr(node.target, "__module__", None) == "_operator":
            return getattr(torch.Tensor, f"__{node.target.__name__.strip('_')}__", None)
        return node.target if node.op == "call_function" else None

    def _value(self, value: Any) -> Any:
        if isinstance(value, Listed):
            name = f"list {len(self.tensors)}"
            self.tensors[name] = {"shape": list(value.shape), "dtype": str(value.dtype).rpartition(".")[2]}
            return {"ref": name}
        if isinstance(value, torch.fx.Node):
            if value not in self._names and not isinstance(example_of(value), torch.Tensor):
                return self._value(example_of(value))
            return self._names[value] if value in self._names else self._define(value)
        if isinstance(value, slice):
            return {"slice": [self._value(part) for part in (value.start, value.stop, value.step)]}
        return [self._value(item) for item in value] if isinstance(value, (tuple, list)) else constant(_number(value))

    def _define(self, node: Any, example: Any = None) -> Any:
        name = f"t{len(self.tensors)}"
        self.tensors[name] = self._describe(example_of(node) if example is None else example)
        self._names[node] = {"ref": name}
        return self._names[node]

    def _submodule(self, node: Any) -> Any:
        found = self._modules.get(node.target) if isinstance(self._modules, dict) else None
        return found if found is not None else getattr(node.graph.owning_module, node.target)

    def _body(self, node: Any, arguments: list[Any]) -> Any:
        """Encode the calls of a subgraph on these arguments, and return what it returns."""
        nodes = list(self._submodule(node).graph.nodes)
        self._names.update(zip((each for each in nodes if each.op == "placeholder"), arguments))
        self.add(nodes)
        return nodes[-1].args[0]

    def _lambda(self, node: Any, parameters: Any, captured: Any) -> dict[str, Any]:
        outer, self.calls = self.calls, []
        returned = self._value(
            self._body(node, [*({"parameter": name} for name in parameters), *self._value(captured)])
        )
        calls, self.calls = self.calls, outer
        is_single = isinstance(returned, list) and len(returned) == 1
        return {"function": list(parameters), "calls": calls, "returns": returned[0] if is_single else returned}

    def _flex_attention(self, node: Any) -> tuple[str, list[Any]]:
        query, key, _, score, mask, scale, _, score_captures, mask_captures = node.args
        args = [_argument(name, self._value(each)) for name, each in zip(("query", "key", "value"), node.args)]
        args.append(_option("score_mod", self._lambda(score, _SCORE_PARAMETERS, score_captures)))
        mask_mod = self._lambda(mask[-1], _SCORE_PARAMETERS[1:], mask_captures)
        q, k = example_of(query), example_of(key)
        if any(not call["target"].endswith("ones") for call in mask_mod["calls"]):
            sizes = [None, None, _number(q.shape[-2]), _number(k.shape[-2]), q.device.type]
            args.append(_option("block_mask", {"apply": f"{_FLEX}.create_block_mask", "args": [mask_mod, *sizes]}))
        args.append(_option("scale", self._value(scale), _number(q.shape[-1]) ** -0.5))
        args.append(_option("enable_gqa", _number(q.shape[1]) != _number(k.shape[1]), False))
        return f"{_FLEX}.flex_attention", args

    def _cond(self, node: Any) -> tuple[str, list[Any]]:
        predicate, *branches, operands = node.args
        functions = [self._lambda(branch, (), operands) for branch in branches]
        return "torch.cond", [*map(_argument, ("pred", "true_fn", "false_fn"), (self._value(predicate), *functions))]

    def _checkpoint(self, node: Any) -> None:
        self._regions.append({"kind": "checkpoint", "options": {}, "number": len(self.calls)})
        returned = self._body(node.args[0], self._value(node.args[1:]))
        self._regions.pop()
        for item in node.users:
            self._names[item] = self._value(returned[item.args[1]])

    def _invocation(self, node: Any) -> tuple[str, list[Any]] | None:
        name = getattr(node.target, "__name__", "")
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            lift = {"flex_attention": self._flex_attention, "cond": self._cond}.get(name)
            return lift(node) if lift else None
        function, written = self._function(node), node.args
        if node.target is getattr and isinstance(written[1], str):
            return f"torch.Tensor.{written[1]}", [_argument("self", self._value(written[0]))]
        if function is not None and name and written and not isinstance(self._value(written[0]), dict):
            reflected = getattr(torch.Tensor, f"__r{function.__name__.strip('_')}__", None)
            if getattr(node.target, "__module__", None) == "_operator" and len(written) == 2:
                function, written = reflected, written[::-1]
        target = function and target_of(function)
        if not target or not is_importable(target):
            return None
        args, kwargs = torch.fx.node.map_arg((written, node.kwargs), lambda each: _number(example_of(each)))
        blanking = blanking_for(target)
        written, named = blanking(written, node.kwargs) if blanking else (written, node.kwargs)
        return target, bind(function, args, kwargs, [self._value(value) for value in (*written, *named.values())])

    def _results(self, node: Any, is_unpacked: bool) -> list[dict[str, Any]]:
        if isinstance(example_of(node), torch.Tensor):
            return [{"name": self._define(node)["ref"], "path": []}]
        items = [user for user in node.users if user.target is operator.getitem and type(user.args[1]) is int]
        items = [item for item in items if isinstance(example_of(item), torch.Tensor)]
        if is_unpacked:  # the public call returns the first of the op's results as it is
            items = [item for item in items if item.args[1] == 0]
        return [{"name": self._define(i)["ref"], "path": [] if is_unpacked else [i.args[1]]} for i in items]

    def _follows_context(self, node: Any) -> bool:
        name = getattr(node.target, "__name__", "")
        if name == "_enter_autocast":
            options = {"device": node.args[0], **({"dtype": constant(node.args[1])} if node.args[1] else {})}
            self._regions.append({"kind": "autocast" if node.args[2] else "none", "options": options})
        elif name == "_set_grad_enabled" and not node.args[0]:
            self._regions.append({"kind": "no_grad", "options": {}})
        elif name in ("_exit_autocast", "_set_grad_enabled"):
            kinds = ("no_grad",) if name == "_set_grad_enabled" else ("autocast", "none")
            del self._regions[len(self._regions) - bool(self._regions and self._regions[-1]["kind"] in kinds) :]
        elif name in ("tag_activation_checkpoint", "wrap_activation_checkpoint"):
            self._checkpoint(node)
        else:
            return False
        return True

    def add(self, nodes: list[Any]) -> None:
        for node in nodes:
            if node.op not in ("call_function", "call_method") or node in self._names or self._follows_context(node):
                continue
            example = example_of(node)
            # With no example it is the op that failed, or it returns nothing. A number is known, and is written as one.
            is_number = isinstance(example, (int, float, *_SYMBOLIC)) and node.target not in ("item", "tolist")
            is_of_sizes = isinstance(example, torch.Size) or (
                node.target is operator.getitem and not self._is_tensor(node)
            )
            if is_number or is_of_sizes or (invocation := self._invocation(node)) is None:
                continue
            target, args = invocation
            is_unpacked = target.startswith(_FLEX) or (target == "torch.cond" and len(example or ()) == 1)
            regions = [region for region in self._regions if region["kind"] != "none"]
            call = {"target": target, "args": args, "location": _location(node), "regions": regions}
            self.calls.append({**call, "results": self._results(node, is_unpacked)})

    def _is_tensor(self, indexing: Any) -> bool:
        return isinstance(indexing.args[0], torch.fx.Node) and isinstance(example_of(indexing.args[0]), torch.Tensor)

    def graph(self, nodes: list[Any]) -> dict[str, Any]:
        with torch._C.DisableTorchFunction():
            self.add(nodes)
        ends = {"outputs": self._outputs(nodes), "inputs": self._inputs(nodes)}
        return {"tensors": self.tensors, "calls": self.calls, **ends}

    def _inputs(self, nodes: list[Any]) -> list[str | None]:
        """Return the name of each argument of the graph that is a tensor which some call uses."""
        names = (self._names.get(node) for node in nodes if node.op == "placeholder")
        return [name.get("ref") if isinstance(name, dict) else None for name in names]

    def _outputs(self, nodes: list[Any]) -> list[str]:
        returned = [item for node in nodes if node.op == "output" for item in node.all_input_nodes]
        return [self._names[item]["ref"] for item in returned if "ref" in self._names.get(item, ())]
