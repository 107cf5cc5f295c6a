"""Looking into a backward pass: its start, what its graph has saved, and its recomputations."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward
from torch.utils._pytree import tree_leaves

from truestep.torch_internals.dynamo import not_compiled

Around = Callable[[Any, bool], AbstractContextManager[None]]

_NEAR = 64  # nodes of the graph

# torch 2.9 shows a saved tensor only by unpacking it, which may start a recomputation.
SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")

_lock = threading.Lock()
_contexts: list[tuple[int, Around]] = []  # each with its thread

# A context in which tensor subclasses act as plain tensors.
without_subclasses = torch._C.DisableTorchFunctionSubclass


@contextmanager
def around_backward(context: Around) -> Iterator[None]:
    """In here, each backward that this thread starts runs inside `context(losses, create_graph)`.

    A function mode could see those calls too, but it would turn off attention's fast path in a
    forward pass, and make a checkpointed layer compile differently from its recomputation.
    """
    entry = threading.get_ident(), context
    with _lock:
        _contexts.append(entry)
        torch.autograd._engine_run_backward = _run_backward  # type: ignore[assignment]
    try:
        yield
    finally:
        with _lock:
            _contexts.remove(entry)
            if not _contexts:
                torch.autograd._engine_run_backward = _engine_run_backward


@not_compiled
def _run_backward(losses: Any, *args: Any, **kwargs: Any) -> Any:
    """What both `backward` and `torch.autograd.grad` end in."""
    is_outermost = kwargs.get("accumulate_grad") and torch._C._current_graph_task_id() == -1
    with ExitStack() as stack:
        for thread, context in list(_contexts) if is_outermost else ():
            if thread == threading.get_ident():
                stack.enter_context(context(losses, args[2]))
        return _engine_run_backward(losses, *args, **kwargs)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def scale_of(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """The tensor by which it multiplies a loss; None until it has done so."""
    return vars(scaler).get("_scale")


def factors_near(losses: Any) -> Iterator[torch.Tensor]:
    """The 0-d tensors by which the last operations that led to these losses have multiplied."""
    nodes: list[Any] = [loss.grad_fn for loss in tensors_in(losses) if loss.grad_fn]
    for node in islice(nodes, _NEAR):
        nodes += [earlier for earlier, _ in node.next_functions if earlier]
        if node.name() == "MulBackward0" and node.next_functions[1][0] is None:
            if SHOWS_SAVED_TENSORS and node._raw_saved_other.unpack_hook is not None:
                continue
            try:
                factor = node._saved_other
            except RuntimeError:  # The graph is spent or out of date, as backward will say.
                return
            if factor is not None and factor.ndim == 0:
                yield factor


def saved_in_graph(losses: Any) -> Iterator[tuple[Any, str]]:
    """Each place where the graph of these losses can save tensors, for `tensors_saved`."""
    nodes: list[Any] = [loss.grad_fn for loss in tensors_in(losses) if loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
        yield from ((node, name) for name in _saving_attributes(type(node)))  # type: ignore[arg-type]


def tensors_saved(place: tuple[Any, str]) -> list[torch.Tensor]:
    """Nothing, once the node has run. It calls no unpack hook, and so recomputes nothing."""
    try:
        saved = getattr(*place)
    except RuntimeError:  # A list of tensors says so when it has been freed.
        return []
    return tensors_in([each.data for each in (saved if type(saved) is tuple else [saved]) if each])


@lru_cache(maxsize=1024)
def _saving_attributes(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_recomputing() -> bool:
    """Whether this thread is running forward code in a backward pass, as checkpointing does."""
    if (node := torch._C._current_autograd_node()) is None:
        return False
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return (
        torch.is_grad_enabled()
        or node.name() == "CheckpointFunctionBackward"
        or (hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint")
    )
