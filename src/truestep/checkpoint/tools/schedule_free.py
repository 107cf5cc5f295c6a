"""A schedule-free optimizer trains at one point and evaluates at another, which is the result."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from truestep.checkpoint.state_dicts import has_groups
from truestep.checkpoint.storage.nested import children, materialize
from truestep.checkpoint.storage.source import Source
from truestep.checkpoint.storage.stored import Derived, StoredTensor


def for_evaluation(
    source: Source, model_key: str, weights: dict[str, Any], tell: Callable[[str], object]
) -> dict[str, Any]:
    """The weights that the optimizers' `eval()` would leave, or else a note that they are not."""
    for key, kind in source.kinds().items():
        state = None if kind in ("module", "average") else source.entry(key).state
        if not _is_training(state, is_optimizers=kind != "value"):
            continue
        moved = _moved(source, state, model_key, weights) if kind == "optimizer" else None
        if moved is None:
            tell(
                f"{key!r} was saved in train mode, so these are the weights of its training point, "
                "not those for evaluation. For those, load the run, call the optimizer's eval(), "
                "and save again."
            )
        elif moved:
            tell(f"{key!r} was saved in train mode. These are the weights that its eval() gives.")
            weights = {name: moved.get(id(tensor), tensor) for name, tensor in weights.items()}
    return weights


def _is_training(state: Any, is_optimizers: bool) -> bool:
    """Whether `train_mode` is set anywhere in an optimizer's state dict but a parameter's state."""
    is_optimizers |= has_groups(state)
    if is_optimizers and isinstance(state, dict) and state.get("train_mode") is True:
        return True
    has_layout = isinstance(state, dict) and not state.keys().isdisjoint({"groups", "param_groups"})
    return any(
        _is_training(item, is_optimizers)
        for name, item in children(state)
        if not (has_layout and name in ("state", "parameters"))
    )


def _moved(
    source: Source, state: Any, model_key: str, weights: dict[str, Any]
) -> dict[int, Any] | None:
    """The weights that change, by their old ids. None unless the state is the paper's method's.

    There the model holds y = (1 - momentum) z + momentum x, and x is wanted.
    """
    # Another saved model may have given the parameters their names, and share them with this one.
    models = {k: source.entry(k).state for k, kind in source.kinds().items() if kind == "module"}
    models |= {model_key: weights, "": weights}
    exported = set(map(id, weights.values()))
    own = {}
    for label, record in state["parameters"].items():
        y = models.get(record["module"], {}).get(record["names"][0])
        if id(y) in exported or record["module"] not in models.keys() - {model_key, ""}:
            own[label] = y
    if not own:
        return {}
    groups = [group for group in state["groups"] if group["options"].get("train_mode") is True]
    if not groups or "state" not in state:
        return None
    moved: dict[int, Any] = {}
    for group in groups:
        options = group["options"]
        momentum = materialize(
            options["betas"][0] if "betas" in options else options.get("momentum")
        )
        for label in filter(state["state"].get, own.keys() & group["parameters"]):
            held = state["state"][label]
            y, z = own[label], held.get("z")
            is_known = "weight_sum" in options and not held.keys() & {"x", "y"} and momentum
            if not (is_known and isinstance(y, StoredTensor) and isinstance(z, StoredTensor)):
                return None
            extrapolate = partial(_extrapolated, y, z, 1 - 1 / float(momentum))
            moved[id(y)] = Derived(y.shape, y.dtype, extrapolate, y, z)
    return moved


def _extrapolated(y: StoredTensor, z: StoredTensor, weight: float) -> Tensor:
    return y.read().lerp_(z.read().to(y.dtype), weight)
