"""Whether the frozen parameters that a checkpoint has left out are those of the live model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from truestep.checkpoint.frozen import DIGEST, fingerprints, is_fingerprint
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.restore.growth import accepts_shape
from truestep.checkpoint.storage.memory import DTYPES
from truestep.torch_internals.distributed import is_dtensor

_ADVICE = (
    "The checkpoint was saved with trainable_only=True: build the model from the base that it was "
    "trained on."
)


def without_fingerprints(
    plan: LoadPlan, key: str, pairs: Mapping[str, Any], live: Mapping[str, Any]
) -> dict[str, Any]:
    """The saved values that are there to load. Each of the others is compared with `live`."""
    wanted = {name: value for name, value in pairs.items() if is_fingerprint(value)}
    same = {}
    for name, record in wanted.items():
        label, tensor = f"{key}/{name}", live.get(name)
        shape, dtype = record.get("shape"), DTYPES.get(str(record.get("dtype")))
        is_shape = type(shape) is list and all(type(size) is int for size in shape)
        if not (isinstance(tensor, Tensor) and is_shape and dtype):
            plan.refuse(f"{label}: its fingerprint does not follow truestep's format")
        elif accepts_shape(plan, label, shape, tensor.shape) and (
            plan.accepts_dtype(label, dtype, tensor.dtype)
        ):
            if list(tensor.shape) == shape and tensor.dtype == dtype:
                same[name] = tensor
            else:  # One at a time, since each is a copy.
                whole = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()  # type: ignore[attr-defined]
                _compare(plan, key, {name: whole[tuple(map(slice, shape))].to(dtype)}, wanted)
    _compare(plan, key, same, wanted)
    return {name: value for name, value in pairs.items() if name not in wanted}


def _compare(
    plan: LoadPlan, key: str, tensors: Mapping[str, Tensor], wanted: Mapping[str, Any]
) -> None:
    found = fingerprints(tensors)
    for name in tensors:
        if found.get(name, {}).get(DIGEST) != wanted[name][DIGEST]:
            plan.mismatch(
                f"{key}/{name}: was frozen, and had other values than it has here", _ADVICE
            )
