"""A schedule-free optimizer trains at one point and evaluates at another, which is the result."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from truestep.checkpoint.state_dicts import has_groups
from truestep.checkpoint.storage.nested import children, materialize
from truestep.checkpoint.storage.source import Source
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.checkpoint.tools.derived import Derived


def for_evaluation(
    source: Source, model_key: str, weights: dict[str, Any], tell: Callable[[str], object]
) -> dict[str, Any]:
    """The weights that the optimizers' `eval()` would leave, or else a note that they are not."""
    for key, kind in source.kinds().items():
        if kind not in ("optimizer", "object") or not _is_training(
            (entry := source.entry(key)).state
        ):
            continue
        moved = _moved(entry.state, model_key, weights) if kind == "optimizer" else None
        if moved is None:
            tell(
                f"{key!r} was saved in train mode, so these are the weights of its training point, "
                "not those for evaluation. For those, load the run, call the optimizer's eval(), "
                "and save again."
            )
        elif moved:
            tell(f"{key!r} was saved in train mode. These are the weights that its eval() gives.")
            weights = weights | moved
    return weights


def _is_training(state: Any) -> bool:
    """Wherever the optimizer keeps the flag, which is never in a parameter's state."""
    if isinstance(state, dict) and state.get("train_mode") is True:
        return True
    skipped = ("state", "parameters") if has_groups(state) or "groups" in _keys(state) else ()
    return any(_is_training(item) for name, item in children(state) if name not in skipped)


def _keys(state: Any) -> Any:
    return state.keys() if isinstance(state, dict) else ()


def _moved(state: Any, model_key: str, weights: dict[str, Any]) -> dict[str, Any] | None:
    """The weights that change. None unless the state is that of the paper's method.

    There the model holds y = (1 - momentum) z + momentum x, and x is wanted.
    """
    records = state["parameters"]
    own = {label for label, record in records.items() if record["module"] in (model_key, "")}
    if not own:
        return {}
    groups = [group for group in state["groups"] if group["options"].get("train_mode") is True]
    if not groups or "state" not in state:
        return None
    moved: dict[str, Any] = {}
    for group in groups:
        options = group["options"]
        momentum = materialize(
            options["betas"][0] if "betas" in options else options.get("momentum")
        )
        for label in filter(state["state"].get, own.intersection(group["parameters"])):
            held, aliases = state["state"][label], records[label]["names"]
            y, z = weights.get(aliases[0]), held.get("z")
            is_known = "weight_sum" in options and not held.keys() & {"x", "y"} and momentum
            if not (is_known and isinstance(y, StoredTensor) and isinstance(z, StoredTensor)):
                return None
            x = Derived(y.shape, y.dtype, partial(_extrapolated, y, z, 1 - 1 / float(momentum)))
            moved |= dict.fromkeys(aliases, x)
    return moved


def _extrapolated(y: StoredTensor, z: StoredTensor, weight: float) -> Tensor:
    return y.read().lerp_(z.read().to(y.dtype), weight)
