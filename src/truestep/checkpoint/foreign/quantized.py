"""bitsandbytes' and torchao's 8-bit optimizer state, read as values under torch's keys.

In both, a value is the entry of a table that its code selects, times the scale of its block.
"""

from typing import Any

import torch
from torch import Tensor

from truestep.checkpoint.inner import inner_optimizers
from truestep.checkpoint.instances import CLASS, is_record, packages_of
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.state_dicts import options_of
from truestep.checkpoint.storage.stored import Derived, StoredTensor

_BITSANDBYTES = "__bnb_optimizer_quant_state__"  # newer versions keep their tensors under this key
_BITSANDBYTES_BLOCKS = (256, 2048)
_SLICE = 1 << 20  # elements


class _Unreadable(Exception):
    pass


def with_values(plan: LoadPlan, key: str, optimizer: Any, saved: Any) -> Any:
    """The saved optimizer with another library's 8-bit state as values, unless it goes back there.

    None after reporting why it cannot be read.
    """
    states = {n: s for n, s in saved.get("state", {}).items() if isinstance(s, dict)}
    library = next(filter(None, map(_library_of, states.values())), "")
    if not library or _belongs_to(library, optimizer):
        return saved
    if not plan.cast:
        plan.mismatch(f"{key}: it has the state of {library}", "To convert it, pass cast=True.")
        return None
    read = _from_torchao if library == "torchao" else _from_bitsandbytes
    for group in saved["groups"]:
        for label in filter(states.__contains__, group["parameters"]):
            try:
                states[label] = read(states[label], group["options"], optimizer)
            except _Unreadable as reason:
                plan.mismatch(f"{key}/{label}: this state of {library} cannot be read: {reason}")
                return None
    plan.report.notes.append(f"{key}: its state was converted from that of {library}")
    live = options_of(optimizer.param_groups[0])
    known = {*live, "initial_lr"}
    groups = [
        group | {"options": {n: v for n, v in group["options"].items() if n in known}}
        for group in saved["groups"]
    ]
    return saved | {"state": saved["state"] | states, "groups": groups, "hyperparameters": []}


def _library_of(state: dict[Any, Any]) -> str:
    if _BITSANDBYTES in state or {"state1", "qmap1"} <= state.keys():
        return "bitsandbytes"
    return "torchao" if any(map(_is_torchao, state.values())) else ""


def _belongs_to(library: str, optimizer: Any) -> bool:
    """Whether the optimizer is one of that library's, or wraps one."""
    optimizers = [optimizer, *inner_optimizers(optimizer).values()]
    return any(library in packages_of(each) for each in optimizers)


def _is_torchao(value: Any) -> bool:
    name = value[CLASS] if is_record(value) else ""
    return name.startswith("torchao.") and name.endswith(".OptimState8bit")


def _from_torchao(state: dict[Any, Any], options: Any, optimizer: Any) -> dict[Any, Any]:
    return {
        key: _looked_up(
            value.get("codes"), value.get("qmap"), value.get("scale"), (value.get("block_size"),)
        )
        if _is_torchao(value)
        else value
        for key, value in state.items()
    }


def _from_bitsandbytes(state: dict[Any, Any], options: Any, optimizer: Any) -> dict[Any, Any]:
    """All of its optimizers use the same keys, and keep any decay under `betas`."""
    state = state | state.get(_BITSANDBYTES, {})

    def moment(number: int) -> Any:
        value = state.get(f"state{number}")
        if not isinstance(value, StoredTensor) or value.dtype != torch.uint8:
            return value
        table, scales = state.get(f"qmap{number}"), state.get(f"absmax{number}")
        return _looked_up(value, table, scales, _BITSANDBYTES_BLOCKS)

    betas, defaults = options.get("betas", ()), optimizer.defaults
    is_alike = len(betas) == len(defaults.get("betas", ())) == 2 and betas[1] != 0
    if not is_alike or ("state2" in state) != ("eps" in defaults):
        raise _Unreadable(
            "only Adam's and Lion's state is known, each for an optimizer of its kind"
        )
    if "state2" not in state:
        return {"exp_avg": moment(1)}
    return {"step": state.get("step"), "exp_avg": moment(1), "exp_avg_sq": moment(2)}


def _looked_up(codes: Any, table: Any, scales: Any, blocks: tuple[Any, ...]) -> Derived:
    """The values of these codes. `blocks` are the sizes that a block may have."""
    parts = codes, table, scales
    if not all(isinstance(part, StoredTensor) for part in parts):
        raise _Unreadable("its codes lack their table or their scales")
    sizes = (n for n in blocks if type(n) is int and n > 0)
    fitting = [n for n in sizes if scales.shape == (-(-codes.numel() // n),)]
    if codes.dtype != torch.uint8 or table.shape != (256,) or not fitting:
        raise _Unreadable("its codes, its table and its scales do not fit together")

    def compute() -> Tensor:
        flat, entries, factors = (part.read().reshape(-1) for part in parts)
        values = torch.empty(len(flat), dtype=torch.float32, device="cpu")
        for start in range(0, len(flat), _SLICE):
            places = torch.arange(start, min(start + _SLICE, len(flat)), device="cpu")
            values[places] = entries[flat[places].long()] * factors[places // fitting[0]]
        return values.view(codes.shape)

    return Derived(codes.shape, torch.float32, compute, *parts)
