"""What is known of an optimizer's state without guessing from the shapes of its tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from truestep import precision
from truestep.optim import RuleOptimizer
from truestep.parts import Form, parts_for
from truestep.precision.eager import SCALES
from truestep.program import Slot
from truestep.ranks import CutTensor
from truestep.torch_internals.distributed import is_dtensor
from truestep.torch_internals.optimizers import FORM_OPTIONS

Group = Mapping[str, Any]


def declared_slots(
    optimizer: Any, group: Group, parameter: Tensor, keys: Iterable[Any]
) -> dict[Any, Slot]:
    """The slots of those keys that a rule declares, and of any optimizer's 8-bit state."""
    slots = optimizer._declared(group, parameter) if isinstance(optimizer, RuleOptimizer) else {}
    for key, (codes, scales) in precision.encoded(keys).items():
        slots[scales] = SCALES._replace(name=precision.slot_of(scales))
        if key in slots:
            slots[codes] = slots[key]._replace(name=precision.slot_of(codes))
    return slots


def group_after_load(own: Group, saved: Group) -> dict[str, Any]:
    """A live group with the saved numbers and strings, which may decide the shapes of its state.

    Prodigy's `slice_p` is such an option.
    """

    def is_plain(value: Any) -> bool:
        if isinstance(value, tuple | list):
            return all(map(is_plain, value))
        return value is None or isinstance(value, int | float | str)

    fixed = ("params", *FORM_OPTIONS)
    return dict(own) | {k: v for k, v in saved.items() if k not in fixed and is_plain(v)}


def forms_of(
    optimizer: Any, group: Group, parameter: Tensor, state: Any
) -> dict[Any, tuple[Slot, Form]]:
    """For a DTensor: how each entry with a shape of its own is to lie beside it."""
    if not is_dtensor(parameter) or not isinstance(state, dict):
        return {}
    parts, slots = parts_for(parameter), declared_slots(optimizer, group, parameter, state)
    return {
        key: (slot, form)
        for key, slot in slots.items()
        if key in state and slot.has_own_shape and (form := parts.form(slot))
    }


def unpacked(optimizer: Any, group: Group, parameter: Tensor, state: Any) -> tuple[Any, Any]:
    """A parameter's state for a save, with packed tensors as pieces of the unsharded run's.

    Scales for blocks that the unsharded run does not have stay packed. The second result then
    lists the parts of the parameter that they belong to.
    """
    boxes = None
    for key, (slot, form) in forms_of(optimizer, group, parameter, state).items():
        parts = parts_for(parameter)
        if not (form.is_packed and parts.holds(form, state[key])):
            continue
        if form.region is None:
            boxes = [[list(offsets), list(sizes)] for offsets, sizes in parts.boxes]
            continue
        own, (length,) = parts.local(form, state[key]), slot.shape(parts.shape)
        run = CutTensor.of_run(
            own if parts.is_first_replica else own[:0], form.region[0][0], length
        )
        state = state | {key: run}
    return state, boxes
