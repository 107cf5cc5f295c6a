"""torch's `AveragedModel`, with tensors paired by name."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_swa_multi_avg_fn

from truestep import names
from truestep.average.adoption import Adoption, adoption_of, can_average, predecessors
from truestep.errors import TruestepError, warn
from truestep.strides import is_expanded
from truestep.torch_internals.conversion import has_foreach_kernels, storage_id
from truestep.torch_internals.modules import is_fsdp1, is_fsdp2

Pairs = list[tuple[Tensor, Tensor]]
"""An average, and the live tensor that it follows."""

_signature = attrgetter("shape", "dtype", "device", "__class__")


class NameMatchedAveragedModel(AveragedModel):
    """A drop-in `torch.optim.swa_utils.AveragedModel` that pairs tensors by name.

    It has the same arguments and state dict, and the same bits wherever names and positions
    agree, except that integer and boolean tensors are copied rather than averaged. Tensors that
    are reordered, registered again, tied or untied later follow their names. Any other change
    of structure is an error until you `adopt` it.

    Args:
        model: The module to average. It is deep-copied into `self.module`.
        device: Where to keep that copy. By default it is where the model is.
        avg_fn: A function of an average, a weight and the count, which returns the new average.
        multi_avg_fn: The same for lists of tensors, in place. With neither, it is a plain mean.
        use_buffers: Average the buffers too, in place of copying them.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> average = ts.NameMatchedAveragedModel(model)
        >>> average.update_parameters(model)
        >>> torch.equal(average.module.weight, model.weight)
        True
    """

    def __init__(
        self,
        model: nn.Module,
        device: int | torch.device | None = None,
        avg_fn: Callable[..., Tensor] | None = None,
        multi_avg_fn: Callable[..., None] | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__(nn.Module(), device, avg_fn, multi_avg_fn, use_buffers)
        self._keeps_own_device = device is not None
        self._warned = False
        self._set_module(_copy(model, device), names.named_tensors(model))
        self.register_load_state_dict_pre_hook(_untie_what_differs)

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        """Fold `model` into the average. If their names or shapes differ, raise and do nothing."""
        slots = names.slots(model)
        live = {slot.name: slot.tensor for slot in slots}
        held = names.named_tensors(self.module)
        alike = held.keys() == live.keys() and all(
            _signature(held[name]) == _signature(tensor) for name, tensor in live.items()
        )
        if not alike:
            _require_fit(held, live)
        held = self._follow_ties(held, live)

        sources = {id(held[name]): (held[name], tensor) for name, tensor in live.items()}
        if not alike:
            # torch hands an avg_fn the live dtype as it is, and fails on the other paths.
            sources = {
                key: (average, tensor.to(average.device, None if self.avg_fn else average.dtype))
                for key, (average, tensor) in sources.items()
            }
        count = int(self.n_averaged)
        averaged: Pairs = []
        for slot in slots if count else ():
            if slot.is_parameter or self.use_buffers:
                average = held[slot.name]
                if id(average) in sources and can_average(average):
                    averaged.append(sources.pop(id(average)))

        samples = [] if self._warned else _sample_16_bit(averaged, count)
        self._average(averaged)
        for average, tensor in sources.values():
            average.copy_(tensor)
        self.n_averaged.add_(1)
        self._warn_if_stuck(samples, held)

    @torch.no_grad()
    def adopt(self, model: nn.Module) -> Adoption:
        """Take on `model`'s structure, and keep the averages whose name and shape still match.

        `self.module` becomes a new copy of `model`. Returns the names that were `kept`, `added`,
        `reshaped` and `dropped`.
        """
        held, live = names.named_tensors(self.module), names.named_tensors(model)
        adoption = adoption_of(held, live)
        last_seen = {name: self._last_seen.get(name, 0) for name in adoption.kept}
        module = _copy(model, self.n_averaged.device if self._keeps_own_device else None)
        if module.training != self.module.training:
            module.train(self.module.training)
        self._set_module(module, live)
        fresh = names.named_tensors(module)
        for group, _, previous in predecessors(live, last_seen):
            if previous is not None:
                tensor, average = fresh[group[0]], held[previous]
                if can_average(tensor) and can_average(average):  # It may have been widened.
                    tensor.data = tensor.data.to(torch.promote_types(tensor.dtype, average.dtype))
                tensor.copy_(average)
        return adoption

    def _set_module(self, module: nn.Module, live: dict[str, Tensor]) -> None:
        self.module = module
        self._last_seen: dict[str, int] = {}
        held = names.named_tensors(module)
        # An element that two views share would be averaged twice. Parameters are copied apart.
        storages: set[int | None] = set()
        for _, tensor in names.distinct(names.named_tensors(module, parameters=False)):
            if (storage := storage_id(tensor)) is not None:
                if storage in storages or is_expanded(tensor):
                    tensor.data = tensor.detach().clone()
                storages.add(storage_id(tensor))
        if held.keys() == live.keys():
            self._follow_ties(held, live)

    def _follow_ties(self, held: dict[str, Tensor], live: dict[str, Tensor]) -> dict[str, Tensor]:
        """Tie and untie the copy's tensors as the model's are. Returns them by name."""
        seen = dict(zip(live, map(id, live.values())))
        ours = [id(held[name]) for name in live]
        one_to_one = len(set(zip(ours, seen.values()))) == len(set(ours)) == len(set(seen.values()))
        if not one_to_one:
            slots = {slot.name: slot for slot in names.slots(self.module)}
            taken: set[int] = set()
            for group, _, previous in predecessors(live, dict.fromkeys(live, 0) | self._last_seen):
                tensor = held[previous or group[0]]
                if id(tensor) in taken:
                    tensor = tensor.detach().clone()
                taken.add(id(tensor))
                for name in group:
                    tensor = _as_registered(tensor, slots[name])
                for name in group:
                    slots[name].put(tensor)
            held = names.named_tensors(self.module)
        self._last_seen = seen
        return held

    def _average(self, pairs: Pairs) -> None:
        if self.avg_fn is not None:  # It may count on being called in the model's order.
            for average, tensor in pairs:
                average.copy_(self.avg_fn(average, tensor, self.n_averaged.to(average.device)))
            return
        groups: dict[tuple[torch.device, torch.dtype], Pairs] = {}
        for pair in pairs:
            groups.setdefault((pair[0].device, pair[0].dtype), []).append(pair)
        for (device, _), group in groups.items():
            count = self.n_averaged.to(device)
            if self.multi_avg_fn is not None or has_foreach_kernels(device):
                averages, tensors = map(list, zip(*group))
                (self.multi_avg_fn or get_swa_multi_avg_fn())(averages, tensors, count)
            else:
                total = count + 1
                for average, tensor in group:  # It rounds as `get_swa_avg_fn` does.
                    average.add_((tensor - average).div_(total))

    def _warn_if_stuck(
        self, samples: list[tuple[Tensor, Tensor, Tensor]], held: dict[str, Tensor]
    ) -> None:
        for average, before, target in samples:
            precision = torch.finfo(average.dtype)
            far = (target - before).abs() > 16 * precision.eps * (before.abs() + precision.tiny)
            if (far & (_sample(average) == before)).any():
                self._warned = True
                name = next(name for name, tensor in held.items() if tensor is average)
                warn(
                    f"The average of {name} did not move towards the model: {average.dtype} is "
                    "too coarse for so small a step. Use ts.EMA, which averages in float32, or "
                    "call .float() on this averaged model."
                )
                return


def _copy(model: nn.Module, device: int | torch.device | None) -> nn.Module:
    advice = "Use ts.EMA, which holds tensors and needs no copy of the module."
    if any(is_fsdp1(module) or is_fsdp2(module) for _, module in names.named_modules(model)):
        raise TruestepError(f"A model under FSDP cannot be deep-copied. {advice}")
    try:
        copy = deepcopy(model)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise TruestepError(f"The model cannot be deep-copied: {error}\n{advice}") from error
    return copy if device is None else copy.to(device)


def _require_fit(held: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> None:
    advice = "If the change is deliberate, call adopt(model) first."
    names.require_match(held, live, ("the average", "the model"), advice)
    unfit = [
        f"\n  {name}: {_describe(held[name])} in the average, but {_describe(tensor)} in the model"
        for name, tensor in live.items()
        if not torch.can_cast(tensor.dtype, held[name].dtype)
        or (tensor.is_meta and not held[name].is_meta)
        or type(tensor).__torch_dispatch__ is not type(held[name]).__torch_dispatch__
    ]
    if unfit:
        raise TruestepError(
            f"The average cannot hold these tensors:{''.join(unfit)}\n"
            "Convert the averaged model as the model was converted, or call adopt(model)."
        )


def _describe(tensor: Tensor) -> str:
    return f"a {tensor.dtype} {type(tensor).__name__} on {tensor.device}"


def _as_registered(tensor: Tensor, slot: names.Registration) -> Tensor:
    if slot.is_parameter and not isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor, slot.tensor.requires_grad)
    return tensor


def _sample_16_bit(pairs: Pairs, count: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """A few of the 16-bit averages, in turn, each with a sample of its values and the model's.

    The user's averaging function may have state, so it cannot be tried on test values. These
    samples show what it does to the real ones.
    """
    coarse = [pair for pair in pairs if pair[0].dtype in (torch.bfloat16, torch.float16)]
    stride = max(1, len(coarse) // 4)
    return [
        (average, _sample(average), _sample(tensor))
        for average, tensor in coarse[count % stride :: stride]
        if storage_id(average) is not None and not average.is_meta
    ]


def _sample(tensor: Tensor) -> Tensor:
    while tensor.dim() > 1:
        tensor = tensor[-1]
    return tensor.reshape(-1)[:1024].float()


def _untie_what_differs(
    self: NameMatchedAveragedModel, state_dict: Mapping[str, Any], prefix: str, *rest: Any
) -> None:
    """The saved average may have followed an untying that this copy has not seen."""
    incoming = names.incoming_tensors(self.module, state_dict, prefix + "module.")
    slots = {slot.name: slot for slot in names.slots(self.module)}
    for _, name in names.conflicts(names.ties(self.module), incoming):
        slots[name].put(_as_registered(slots[name].tensor.detach().clone(), slots[name]))
