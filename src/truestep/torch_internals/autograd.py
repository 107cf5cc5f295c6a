"""Looking into a backward pass: what its graph has saved, and whether layers are recomputed."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_NEAR = 64  # nodes of the graph

# A context in which tensor subclasses act as plain tensors.
without_subclasses = torch._C.DisableTorchFunctionSubclass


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
        # Reading a tensor that was saved through hooks would start a recomputation.
        if node.name() == "MulBackward0" and node._raw_saved_other.unpack_hook is None:
            try:
                factor = node._saved_other
            except RuntimeError:  # The graph is spent or out of date, as backward will say.
                return
            if factor is not None and factor.ndim == 0 and not factor.requires_grad:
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
        yield from ((node, name) for name in _saving_attributes(type(node)))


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
