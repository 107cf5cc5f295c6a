"""The manual's examples run: each page's Python blocks in order, in one namespace."""

import doctest
import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import pytest
import torch

import truestep as ts

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    text = page.read_text()
    for found in re.finditer(r"^```python\n(.*?)^```", text, re.S | re.M):
        yield "\n" * text.count("\n", 0, found.start(1)) + found[1]


@pytest.mark.parametrize("page", [p for p in PAGES if any(blocks(p))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    names = [f"ts.{name}" for name in ts.__all__] + ts.optim.__all__
    assert [name for name in names if not re.search(rf"\b{name}\b", page)] == []


PUBLIC = [
    *(f"truestep:{name}" for name in ts.__all__ if name != "optim"),
    *(f"truestep.optim:{name}" for name in ts.optim.__all__),
    *(f"truestep.integrations.transformers:{name}" for name in ("EMACallback", "ShardCallback")),
    *(f"truestep.integrations.lightning:{name}" for name in ("EMACallback", "CheckpointIO")),
]


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name.startswith("truestep.optim"):
        monkeypatch.setenv("TRUESTEP_BACKEND", "loop")  # which saves compiling each
    thing = pkgutil.resolve_name(name)
    scope = {"torch": torch, "nn": torch.nn, "ts": ts, thing.__name__: thing}
    example = doctest.DocTestParser().get_doctest(thing.__doc__, scope, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", ts.optim.__all__)
def test_each_optimizers_docstring_explains_its_own_arguments(name):
    kind = getattr(ts.optim, name)
    explained = ts.optim.RuleOptimizer.__doc__ + kind.__doc__
    arguments = inspect.signature(kind).parameters.keys() - {"options"}
    assert [
        each for each in arguments if not re.search(rf"(?m)^ +(\w+, )*{each}[:,]", explained)
    ] == []


def test_the_learning_rate_example_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "learn_lr.py"))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 10
