"""What keeps a reduced script from becoming nonsense, and the changes that may be its control."""

import ast
import textwrap

import pytest

from minrepro.reduce.source.changes import changes_for, one_less, switched
from minrepro.reduce.source.derivatives import Linearity
from minrepro.reduce.source.groups import as_group_of_one, relies_on_launcher
from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.rules.deletions import drop_statements
from minrepro.reduce.source.rules.inlining import spread_arguments
from minrepro.reduce.source.stacks import library_functions
from minrepro.reduce.source.subject import Source, SourceSubject
from minrepro.reduce.source.text import canonical
from minrepro.reduce.source.tree import Tree, code


@pytest.mark.parametrize(
    ("before", "name", "after"),
    [
        ("jax.jit(f)(x)", "without jit", "f(x)"),
        ("@jax.jit\ndef g(): return x", "without jit", "def g(): return x"),
        ("jax.jit(f, donate_argnums=0)(x)", "without donate_argnums in jit", "jax.jit(f)(x)"),
        ("checkpoint(f, x, use_reentrant=True)", "without checkpoint", "f(x)"),
        ("checkpoint(f, use_reentrant=True)", "with use_reentrant=False in checkpoint", "checkpoint(f, use_reentrant=False)"),
        ("vmap(f, in_dims=(None, 1))(w, x)", "on one example, without vmap", "f(w, x[:, 0])"),
        ("vmap(f)(*batch)", "on one example, without vmap", "(lambda *xs: f(*[x[0] for x in xs]))(*batch)"),
        ("with torch.autocast('cpu'): f(x)", "outside autocast", "f(x)"),
        ("x += f(x).relu_()", "with no operation in place", "x = x + f(x).relu_()"),
        ("f(x.half(), torch.bfloat16)", "in float32", "f(x.float(), torch.float32)"),
        ("shard_map(f, mesh=m)(x)", "with check_vma=False in shard_map", "shard_map(f, mesh=m, check_vma=False)(x)"),
        ("jvp(f, (x,), (t,))", "without jvp", "(f(*(x,)),) * 2"),
        ("linearize(f, x)", "without linearize", "(f(x), f)"),
        ("f(x.cuda(), 'cuda:0', 'nccl')", "on the CPU", "f(x.to('cpu'), 'cpu', 'gloo')"),
        ("for _ in range(3): f(x)", "with one turn of each loop", "for _ in range(1): f(x)"),
    ],
)  # fmt: skip
def test_a_change_is_named_and_made(before, name, after):
    head = "import jax, torch\n"
    source = canonical(head + before)
    by_name = {change.name: change for change in changes_for(source, ())}
    assert by_name[name].applied(source) == canonical(head + after)


def test_a_change_is_made_again_to_what_is_left_and_not_to_a_script_without_its_subject():
    [change] = [each for each in changes_for("y = jit(f)(g(x))", ()) if each.name == "without jit"]
    assert change.applied("jit(f)(1)") == "f(1)\n"
    assert not change.applies_to("f(1)")


def test_a_switch_follows_the_imports():
    change = switched("with cuDNN off", "torch.backends.cudnn.enabled = False")
    assert change.applied("import torch\nf()") == "import torch\ntorch.backends.cudnn.enabled = False\nf()\n"


def test_only_a_number_that_may_be_a_limit_is_lowered():
    assert [change.applied("f(65536, 2)") for change in one_less("f(65536, 2)")] == ["f(65535, 2)\n"]
    assert one_less("f(3, 2)") == []


@pytest.mark.parametrize(("new", "is_kept"), [("dx", True), ("x", False), ("jnp.ones(2)", False)])
def test_a_derivative_keeps_its_tangent(new, is_kept):
    source = """
        @f.defjvp
        def rule(primals, tangents):
            (x,), (dx,) = primals, tangents
            return f(x), dx * cos(x)
    """
    tree = Tree(textwrap.dedent(source))
    [product] = [node for node in tree.find(ast.BinOp) if code(node) == "dx * cos(x)"]
    assert Linearity(tree).is_kept_by({product: new}) == is_kept


class Unobserved(SourceSubject):
    observation = render = measure = fingerprint = isolation = present = None


@pytest.mark.parametrize(("body", "is_kept"), [("return x", True), ("pass", False), ("x + 1", False)])
def test_a_function_keeps_its_result(body, is_kept):
    Unobserved.__abstractmethods__ = frozenset()
    subject = Unobserved(Source("def forward(x):\n    return x + 1\n"))
    assert subject.keeps_form(Source(f"def forward(x):\n    {body}\n")) == is_kept


def test_a_group_of_one_needs_no_address_and_no_launcher():
    source = canonical(
        "import os, torch\nos.environ['MASTER_PORT'] = '1'\ntorch.distributed.init_process_group('gloo')"
    )
    alone = as_group_of_one(source)
    assert relies_on_launcher(source) and not relies_on_launcher(alone)
    assert "MASTER_PORT" not in alone


def test_only_the_library_functions_below_the_script_are_its_way_to_the_failure():
    frames = [
        ("repro.py", "<module>"),
        ("/x/site-packages/flax/jit.py", "wrapped"),
        ("repro.py", "step"),
        ("/x/site-packages/optax/chain.py", "update"),
        ("/x/site-packages/jax/tree.py", "map"),
    ]
    output = "".join(f'  File "{file}", line 3, in {name}\n' for file, name in frames)
    assert library_functions(output) == {("optax", "update")}


@pytest.mark.parametrize(("source", "left"), [("f()\npass\ng()", ["f()\ng()\n"]), ("if f():\n    pass", [])])
def test_a_pass_goes_unless_it_is_a_whole_block(source, left):
    tree = Tree(canonical(source))
    [node] = [each for each in ast.walk(tree.module) if isinstance(each, ast.Pass)]
    assert [tree.edited(proposal.edit) for proposal in drop_statements(tree, node, seen=None)] == left


@pytest.mark.parametrize(
    ("rule", "kind", "source", "left"),
    [
        (drop_statements, ast.Assign, "def f(x):\n    x = g(x)\n    return x", "def f(x):\n    return x"),
        (spread_arguments, ast.Starred, "f(w, *(x, y))", "f(w, x, y)"),
    ],
)
def test_what_a_rule_leaves(rule, kind, source, left):
    tree = Tree(canonical(source))
    [node] = tree.find(kind)
    assert [tree.edited(proposal.edit) for proposal in rule(tree, node, Seen())] == [canonical(left)]
