"""Two rules of the design: torch's private API lies in one package, and docs/api.md is complete."""

import ast
import importlib
import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Joinable

import truestep as ts

SOURCE = Path(ts.__file__).parent
API_PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()

# Private names that are not torch's, or that files written by torch hold for good.
NOT_TORCHS_API = {
    *("_make", "_replace", "_asdict", "_fields", "_exit", "_register_atexit"),  # Python's
    *("_FabricOptimizer", "_load_optimizer_and_scheduler"),  # of Lightning and transformers
    *("_core", "_reconstruct"),  # numpy's, in pickles
    *("_extra_state", "_StorageInfo", "_MEM_FORMAT_ENCODING", "_get_layout"),  # in checkpoints
    *("_diffusers_version", "_stable_baselines3_version"),  # in those libraries' files
    *("_getframe", "_random", "_count_elements"),  # of the standard library, for watching a step
    "_data",  # of os.environ
    "_like",  # the end of a public name, such as zeros_like
}


def is_private(name):
    # One that ends in an underscore is a prefix, such as "_foreach_".
    return re.fullmatch(r"_[a-zA-Z]\w*(?<!_)", name) is not None


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)
        elif isinstance(node, ast.Dict):  # the members of a class that is made at run time
            yield from (key.value for key in node.keys if isinstance(key, ast.Constant))


def torchs_names():
    optimizer = torch.optim.SGD([torch.ones(1)])
    scheduler = torch.optim.lr_scheduler.ChainedScheduler(
        [torch.optim.lr_scheduler.ConstantLR(optimizer)]
    )
    owners = [torch.Tensor, torch.UntypedStorage, nn.Module(), optimizer, scheduler]
    return {name for owner in owners for name in dir(owner)}


def private_uses(tree, ours, torchs):
    """Private names that come from outside: imported from torch, read, or given as a string."""
    own, nodes = set(defined_names(tree)), list(ast.walk(tree))
    fragments = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from filter(is_private, path) if path[0] == "torch" else ()
        elif isinstance(node, ast.Attribute | ast.Constant) and node not in fragments:
            name = node.attr if isinstance(node, ast.Attribute) else str(node.value)
            owner = getattr(node.value, "id", None)
            is_foreign = owner == "torch" or name in torchs or name not in ours
            if is_foreign and is_private(name) and not (owner == "self" and name in own):
                yield name


def test_torchs_private_api_is_used_only_in_torch_internals():
    trees = {
        str(path.relative_to(SOURCE)): ast.parse(path.read_text())
        for path in SOURCE.rglob("*.py")
        if path.parent.name != "torch_internals"
    }
    ours, torchs = {name for tree in trees.values() for name in defined_names(tree)}, torchs_names()
    found = {
        path: names
        for path, tree in trees.items()
        if (names := set(private_uses(tree, ours, torchs)) - NOT_TORCHS_API)
    }
    assert not found, f"Move these to torch_internals/: {found}"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("from torch.utils._pytree import tree_map", "_pytree"),
        ("import torch._dynamo", "_dynamo"),
        ("torch._foreach_norm(tensors)", "_foreach_norm"),
        ("def _check(): torch._check(True)", "_check"),
        ("self._parameters = module._parameters", "_parameters"),
        ("getattr(tensor, '_local_tensor')", "_local_tensor"),
        ("tensor._backward_hooks = None", "_backward_hooks"),
    ],
)
def test_each_kind_of_private_use_is_found(code, name):
    tree = ast.parse(code)
    assert list(private_uses(tree, set(defined_names(tree)), torchs_names())) == [name]


def test_each_module_of_torch_internals_has_a_test():
    tests = Path(__file__).parent / "torch_internals"
    modules = {path.name for path in (SOURCE / "torch_internals").glob("[a-z]*.py")}
    assert {path.name.removeprefix("test_") for path in tests.glob("test_*.py")} == modules


def rows(mark):
    """The rows of the page's tables whose first cell holds `mark`, as pairs of cells."""
    cells = [line.split(" | ", 1) for line in API_PAGE.splitlines() if line.startswith("| ")]
    return [row for row in cells if mark in row[0]]


def names_in(text):
    return set(re.findall(r"`\.?(\w+)[`(]", text))


def public(thing, base=object):
    return {name for name in set(dir(thing)) - set(dir(base)) if not name.startswith("_")}


def test_the_exports_are_those_on_the_page():
    assert set(ts.__all__) == set(re.findall(r"`ts\.(\w+)", API_PAGE))
    cells = " ".join(first for first, _ in rows("`ts.optim."))
    assert set(ts.optim.__all__) == names_in(cells.replace("ts.optim.", ""))
    for package in (ts, ts.optim):
        others = public(package) - set(package.__all__)
        assert all(inspect.ismodule(getattr(package, name)) for name in others)


def test_the_signatures_are_those_on_the_page():
    for name, arguments in re.findall(r"\| `ts\.([\w.]+)\((.*?)\)` \|", API_PAGE):
        signature = inspect.signature(attrgetter(name)(ts))
        listed = re.findall(r"(?:^|, )\**(\w+)", arguments)
        # RuleOptimizer's named options have a row of their own.
        options = names_in(rows("The options of all")[0][1]) if "Rule" in name else ()
        assert [each for each in signature.parameters if each not in options] == listed, name


def test_the_optimizers_have_only_the_attributes_on_the_page(monkeypatch):
    def params():
        return [nn.Parameter(torch.ones(2, 2))]

    reports = {"grad_norm", "skipped"}
    assert reports <= names_in(rows("optimizer.step(")[0][0])
    for name in set(ts.optim.__all__) - {"RuleOptimizer"}:
        plain = getattr(torch.optim, name, torch.optim.SGD)(params())
        ours = getattr(ts.optim, name)(params())
        own = (
            names_in(rows("`Muon.orthogonalize")[0][0].replace("Muon.", ""))
            if name == "Muon"
            else set()
        )
        assert public(ours, plain) == reports | {"rule", "initial_state"} | own, name
    plain = torch.optim.SGD(params())
    assert public(ts.fuse(torch.optim.SGD(params())), plain) == reports
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = ts.shard(torch.optim.SGD(params()))
    finally:
        dist.destroy_process_group()
    listed = reports | names_in(rows("`ts.shard(")[0][1])
    assert public(sharded, plain) - public(Joinable) == listed


def test_the_averages_have_only_the_attributes_on_the_page():
    model = nn.Linear(2, 2)
    ema, average = ts.EMA(model), ts.NameMatchedAveragedModel(model)
    assert public(ema) == names_in(rows("`ts.EMA(")[0][1])
    listed = names_in(rows("`ts.NameMatchedAveragedModel(")[0][1]) - {"AveragedModel"}
    assert public(average, torch.optim.swa_utils.AveragedModel(model)) == listed
    for adoption in (ema.adopt(), average.adopt(model)):
        assert public(adoption) == names_in(rows("What `adopt` returns")[0][1])


def test_the_reports_have_only_the_attributes_on_the_page():
    param = nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    optimizer = ts.optim.SGD([param], momentum=0.9)
    optimizer.step()
    report = ts.explain(optimizer)
    attributes = public(report) | public(report.tensors[0]) | public(report.state[0])
    assert attributes == names_in(rows("`ts.explain(")[0][1])
    found = ts.verify(ts.optim.SGD, lambda params: torch.optim.SGD(params, lr=1.0), steps=1)
    assert public(found) | public(found.difference) == names_in(rows("`ts.verify(")[0][1])


def test_saves_and_loads_have_only_the_attributes_on_the_page(tmp_path):
    pending = ts.save(tmp_path, {"step": 1}, background=True)
    pending.wait()
    assert public(pending) == names_in(rows("`ts.save(")[0][1])
    loaded = ts.load(tmp_path)
    assert public(loaded, dict) | public(loaded.report) == names_in(rows("`ts.load(")[0][1])


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_the_integrations_have_only_the_classes_and_attributes_on_the_page(framework):
    pytest.importorskip(framework)
    module = importlib.import_module(f"truestep.integrations.{framework}")
    found = set(module.__all__)
    for name in module.__all__:
        kinds = getattr(module, name).__mro__
        ours = [kind for kind in kinds if kind.__module__.startswith("truestep.")]
        found |= public(kinds[0], kinds[len(ours)])
        # A callback needs a trainer, so its attributes are read from its source.
        for node in ast.walk(ast.parse("".join(map(inspect.getsource, ours)))):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and re.fullmatch(r"self\.[a-z]\w*", ast.unparse(node)):
                found.add(node.attr)
    assert found == names_in(rows(module.__name__)[0][1])
