"""Encoding and decoding whole tensors in plain torch, by the programs that the kernels run."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from truestep.errors import TruestepError
from truestep.parts import parts_for, run_in
from truestep.precision.codes import SCALE_DTYPE
from truestep.precision.transform import Held, Storage, stored
from truestep.program import BLOCK, ELEMENTS, Builder, Program, Slot, compute_dtype
from truestep.program.evaluate import block_maxima, compute, each_element, to_device
from truestep.strides import places
from truestep.torch_internals.distributed import is_dtensor, local_part

_SLICE = 1 << 17  # elements
_VALUE = "value of "

SCALES = Slot("scales", SCALE_DTYPE, ELEMENTS, block=BLOCK)


def run(program: Program, tensors: Mapping[str, Tensor], like: Tensor) -> dict[str, Tensor]:
    """What an elementwise program would store, for a parameter of `like`'s shape and strides."""
    shape, count = like.shape, like.numel()
    last_use = {i: number for number, node in enumerate(program.nodes) for i in node.inputs}
    last_use |= {number: -1 for _, number in program.stores}
    values: dict[int, Tensor] = {}
    for number, node in enumerate(program.nodes):
        inputs = [values[i] for i in node.inputs]
        if not (program.by_block[number] or program.axes[number].is_scalar):
            inputs = [
                each_element(value, count).view(shape) if program.by_block[i] else value
                for i, value in zip(node.inputs, inputs)
            ]
        if node.op == "load":
            value = tensors[node.attribute].to(node.dtype)
            if program.axes[number] is ELEMENTS and not program.by_block[number]:
                value = value.reshape(shape)
        elif node.op == "constant":
            value = torch.tensor(float.fromhex(node.attribute), dtype=torch.float64, device="cpu")
            value = value.to(node.dtype)
        elif node.op == "place":
            value = places(like, program.has_blocks).to(node.dtype)
        elif node.op == "block_max":
            value = block_maxima(inputs[0].to(like.device).expand(shape).reshape(-1))
        else:
            device = next((x.device for x in inputs if not x.is_cpu), inputs[0].device)
            value = compute(node, [to_device(x, device) for x in inputs])
        values[number] = value
        for i in {i for i in node.inputs if last_use[i] == number}:
            del values[i]
    return {name: values[n].to(program.slot(name).dtype) for name, n in program.stores}


def read(storage: Storage, tensors: Mapping[str, Tensor], like: Tensor) -> dict[str, Tensor]:
    """The float32 values of the slots that are stored as codes, and the weights' master."""
    slots = [held.slot for held in storage.held if held.codes]
    slots += ["param"] * bool(storage.master or storage.remainder)
    pairs = tuple((slot, like.dtype if slot == "param" else torch.float32) for slot in slots)
    made = _run_anywhere(stored(_copying(pairs, False), storage), tensors, like) if slots else {}
    return {slot: made[_VALUE + slot] for slot in slots}


def write(
    storage: Storage,
    tensors: Mapping[str, Tensor],
    values: Mapping[str, tuple[Tensor, torch.dtype]],
    like: Tensor,
) -> dict[str, Tensor]:
    """The tensors to store for these values of slots, each given with its dtype in the program."""
    program = _copying(tuple((slot, dtype) for slot, (_, dtype) in values.items()), True)
    given = {_VALUE + slot: value for slot, (value, _) in values.items()}
    return _run_anywhere(stored(program, storage), {**tensors, **given}, like)


@cache
def _copying(slots: tuple[tuple[str, torch.dtype], ...], inwards: bool) -> Program:
    builder, stores = Builder(), {}
    for slot, dtype in slots:
        ends = [(slot, dtype), (_VALUE + slot, compute_dtype(dtype))]
        source, target = ends[::-1] if inwards else ends
        builder.declare(*target)
        stores[target[0]] = builder.load(*source)
    return builder.finish(stores)


def _run_anywhere(
    program: Program, tensors: Mapping[str, Tensor], like: Tensor
) -> dict[str, Tensor]:
    if not is_dtensor(like):
        return run(program, tensors, like)
    blocks = {slot.name for slot in program.slots if slot.block > 1}
    own = {n: _local_scales(t, like) if n in blocks else local(t) for n, t in tensors.items()}
    made = run(program, own, local(like))
    for name, part in made.items():
        if name in blocks:
            made[name] = _beside(like, part)
        elif program.slot(name).axes is ELEMENTS:
            made[name] = torch.empty_like(like, dtype=part.dtype)
            local(made[name]).copy_(part)
    return made


def zeros(like: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes and the scales of zeros."""
    codes = torch.zeros_like(like, dtype=dtype, memory_format=torch.contiguous_format)
    return codes, zero_scales(codes)


def zero_scales(codes: Tensor, param: Tensor | None = None) -> Tensor:
    like = param if param is not None and _needs_blocks_by_part(param, codes) else codes
    return _beside(like, torch.zeros(_blocks(like), dtype=SCALE_DTYPE, device=codes.device))


def _beside(like: Tensor, scales: Tensor) -> Tensor:
    """The scales of this rank's part, as a DTensor if `like` is one."""
    form = parts_for(like).form(SCALES) if is_dtensor(like) else None
    return parts_for(like).wrap(form, scales) if form else scales


def _local_scales(scales: Tensor, like: Tensor) -> Tensor:
    """The reverse of `_beside`. Scales in any other form stay as they are."""
    form = parts_for(like).form(SCALES) if is_dtensor(like) else None
    if form and parts_for(like).holds(form, scales):
        return parts_for(like).local(form, scales)
    if form and is_dtensor(scales) and parts_for(like).packs(like):
        own = local_part(scales).flatten()  # The zeros that pad packed codes have no scales.
        return torch.nn.functional.pad(own, (0, form.needed[0] - len(own)))
    return scales


def encode_beside(param: Tensor, values: Tensor, signed: bool) -> tuple[Tensor, Tensor]:
    """As `encode`, with the blocks and scales that the parts of a DTensor `param` need."""
    if _needs_blocks_by_part(param, values):
        parts, flat = parts_for(param), local(values).reshape(-1)
        runs = {box: run_in(parts.shape, box, range(param.ndim)) for box in parts.boxes}
        codes = torch.empty_like(values, dtype=torch.int8 if signed else torch.uint8).contiguous()
        scales_of = {}
        for box, run in runs.items():
            if run is None:  # The step will refuse such parts, by the parameter's name.
                return encode(values, signed)
            local(codes).view(-1)[slice(*run)], scales_of[box] = encode(flat[slice(*run)], signed)
        return codes, _beside(param, scales_of[parts.own])
    codes, scales = encode(values, signed)
    if is_dtensor(param) and codes.shape != param.shape and parts_for(param).packs(codes):
        scales = _beside(param, _local_scales(scales, codes)[: _blocks(param)])
    return codes, scales


def _needs_blocks_by_part(param: Tensor, state: Tensor) -> bool:
    """Whether each rank has all of the state, but its blocks would cross the parameter's parts."""
    if not _is_cut(param) or _is_cut(state) or state.numel() != param.numel():
        return False
    form = parts_for(param).form(SCALES)
    return form is not None and form.region is None


def _is_cut(tensor: Any) -> bool:
    return is_dtensor(tensor) and not all(each.is_replicate() for each in tensor.placements)


def _blocks(tensor: Tensor) -> int:
    return -(-local(tensor).numel() // BLOCK)


def encode(values: Tensor, signed: bool) -> tuple[Tensor, Tensor]:
    """The nearest codes, and their scales. Unless they are `signed`, a negative value is NaN."""
    codes, scales = zeros(values, torch.int8 if signed else torch.uint8)
    values, own = local(values), _local_scales(scales, codes)
    if values.is_meta or not _distinct(values).any():
        return codes, scales
    for elements, blocks in _slices(values.numel()):
        part = _flat_part(values.detach(), elements)
        made = write(_as_codes(codes.dtype), {}, {"state": (part, torch.float32)}, part)
        local(codes).view(-1)[elements], own[blocks] = made["codes"], made["scales"]
    return codes, scales


def decode(codes: Tensor, scales: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values, in a new contiguous tensor."""
    if problem := misfit(codes, scales):
        raise TruestepError(f"This 8-bit state cannot be read: {problem}.")
    values = torch.empty_like(codes, dtype=dtype, memory_format=torch.contiguous_format)
    codes, scales = local(codes), _local_scales(scales, codes)
    for elements, blocks in _slices(0 if codes.is_meta else codes.numel()):
        part = {"codes": _flat_part(codes, elements), "scales": scales[blocks]}
        local(values).view(-1)[elements] = read(_as_codes(codes.dtype), part, part["codes"])[
            "state"
        ]
    return values


def misfit(codes: object, scales: object, param: Tensor | None = None) -> str:
    """Why these are not codes and their scales; "" if they are.

    Given the `param`, scales that lie beside its parts may go with whole codes.
    """
    if not isinstance(codes, Tensor) or not isinstance(scales, Tensor):
        return f"its {'scales' if isinstance(codes, Tensor) else 'codes'} are missing"
    if codes.dtype not in (torch.int8, torch.uint8) or scales.dtype != SCALE_DTYPE:
        return (
            f"its codes are {codes.dtype} and its scales {scales.dtype}, so something has cast "
            "them, as a plain optimizer's load_state_dict does"
        )
    like = codes
    if _is_cut(scales) and not _is_cut(codes):
        if param is None:
            return "each rank has only the scales of its own part. Read it from a checkpoint"
        like = param
    blocks, scales = _blocks(like), _local_scales(scales, like)
    if scales.shape != (blocks,):
        return f"its scales have shape {tuple(scales.shape)}, and its codes need {(blocks,)}"
    return ""


def has_negatives(values: Tensor) -> bool:
    return not values.is_meta and bool((_distinct(local(values)) < 0).any())


def remainder_of(weights: Tensor, master: Tensor) -> Tensor:
    """A whole master as a split one. The weights stay, so a tie loses the master's last bit."""
    remainder = torch.empty_like(weights, dtype=torch.int16)
    weights, master = local(weights), local(master)
    difference = master.view(torch.int32) - weights.float().view(torch.int32)
    is_current = (master.to(weights.dtype) == weights) & (master.signbit() == weights.signbit())
    local(remainder).copy_(torch.where(is_current, difference, 0).clamp(max=2**15 - 1))
    return remainder


def master_of(weights: Tensor, remainder: Tensor) -> Tensor:
    """A split master as a whole one, which rounds to the weights even at a tie."""
    master = weights.float()
    if weights.dtype == torch.bfloat16:
        wide = local(master)
        joined = wide.view(torch.int32) + local(remainder).clamp(min=1 - 2**15)
        wide.copy_(joined.view(torch.float32).where(~joined.view(torch.float32).isnan(), wide))
    return master


def local(tensor: Tensor) -> Tensor:
    """The blocks of a DTensor are those of each rank's part."""
    return local_part(tensor) if is_dtensor(tensor) else tensor


def _as_codes(dtype: torch.dtype) -> Storage:
    return Storage((Held("state", dtype, "codes", "scales"),))


def _distinct(values: Tensor) -> Tensor:
    """Without the repeats that a stride of 0 makes."""
    return values[tuple(slice(None if stride else 1) for stride in values.stride())]


def _slices(count: int) -> Iterator[tuple[slice, slice]]:
    for start in range(0, count, _SLICE):
        end = min(start + _SLICE, count)
        yield slice(start, end), slice(start // BLOCK, -(-end // BLOCK))


def _flat_part(tensor: Tensor, part: slice) -> Tensor:
    if tensor.is_contiguous():
        return tensor.view(-1)[part]
    return tensor.take(torch.arange(part.start, part.stop, device=tensor.device))
