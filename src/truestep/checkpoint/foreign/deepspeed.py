"""A folder written by DeepSpeed, with ZeRO-1 or ZeRO-2 from any number of ranks, or without ZeRO.

Each group's parameters lie end to end in one flat tensor, of which each rank has an equal slice.
The model's file lists their names and shapes in that order.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truestep.checkpoint.foreign import files
from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.foreign.roles import MASTERS
from truestep.checkpoint.state_dicts import options_of
from truestep.checkpoint.storage.disk import damaged, well_formed
from truestep.errors import TruestepError

_MODEL = "mp_rank_00_model_states.pt"
_RANK = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_BASE, _WEIGHTS = "base_optimizer_state", "single_partition_of_fp32_groups"


def recognises(folder: Path) -> bool:
    return _has_states(folder) or ((folder / "latest").is_file() and bool(_tags(folder)))


def read(source: Imported, folder: Path) -> None:
    source.format = source.format or "DeepSpeed"
    with source.reading("optimizer" if "model" in source.kinds() else "model"):
        folder = folder if _has_states(folder) else _latest(source, folder)
        _refuse_split_model(folder)
        content = files.read_part(path := folder / _MODEL)
        if not isinstance(content, dict) or not isinstance(content.get("module"), dict):
            raise damaged(path, "it holds no module")
        layout = content.pop("param_shapes", None)
        if layout is not None:
            del content["optimizer"]
        module = content["module"]
        for name, value in content.items():
            key = "model" if name == "module" else str(name)
            if key in source.kinds() or name == "frozen_param_fragments":
                source.leave(f"{_MODEL}: {name}", "another entry holds the same", path)
            else:
                source.add(key, value, path)
        if layout is not None:
            ranks = {int(m[1]): p for p in folder.iterdir() if (m := _RANK.fullmatch(p.name))}
            with source.reading("optimizer", path, *ranks.values()):
                _read_ranks(source, folder, ranks, layout, module)


def _has_states(folder: Path) -> bool:
    return any(folder.glob("*_model_states.pt"))


def _tags(folder: Path) -> list[str]:
    return sorted({path.parent.name for path in folder.glob("*/*_model_states.pt")})


def _latest(source: Imported, folder: Path) -> Path:
    tag = files.read_text(path := folder / "latest").strip()
    source.paths[path] = set()
    if tag not in _tags(folder):
        raise TruestepError(
            f"{path} names {tag[:100]!r}, which is no checkpoint beside it. Pass one of these "
            f"folders instead: {', '.join(_tags(folder))}."
        )
    return folder / tag


def _refuse_split_model(folder: Path) -> None:
    others = {path.name for path in folder.glob("*_model_states.pt")} - {_MODEL}
    if any(name.startswith("zero_pp_rank") for name in others):
        raise TruestepError(
            f"{folder} was saved with ZeRO-3, which splits the weights too. DeepSpeed's converter "
            "zero_to_fp32.py, which it writes beside the checkpoint, joins them: load its output."
        )
    if others:
        raise TruestepError(
            f"{folder} holds a model that is split by tensors, layers or experts ({min(others)}). "
            "Join it with DeepSpeed's converter, deepspeed.checkpoint.ds_to_universal."
        )


def _read_ranks(
    source: Imported, folder: Path, paths: dict[int, Path], layout: Any, module: dict[str, Any]
) -> None:
    def part(rank: int) -> Any:
        path = paths.get(rank, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        return files.read_part(path)["optimizer_state_dict"]

    with well_formed(folder):
        first = part(0)
        counts = first["partition_count"]
        count = max(counts) if isinstance(counts, list) else counts
        if max(paths) >= count:
            raise ValueError(f"it was saved by {count} ranks, but has a file of rank {max(paths)}")
        ranks = [first, *map(part, range(1, count))]
        layout = [layout] if isinstance(layout, dict) else layout
        optimizer, masters = _joined(ranks, layout)
    source.add("optimizer", optimizer)
    bulky = (_BASE, _WEIGHTS, "param_slice_mappings")
    source.add("zero", {key: value for key, value in first.items() if key not in bulky})
    if any(getattr(module.get(name), "dtype", t.dtype) != t.dtype for name, t in masters.items()):
        # A tied weight is listed under one name only.
        by_memory = {module[n].data_ptr(): t for n, t in masters.items() if n in module}
        widened = {
            name: by_memory.get(tensor.data_ptr(), tensor)
            for name, tensor in module.items()
            if isinstance(tensor, Tensor) and tensor.numel()
        }
        source.add(MASTERS, module | widened | masters, *paths.values())


def _joined(ranks: list[Any], layout: list[Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The state dict of the plain optimizer, with names in the place of ids, and its weights."""
    state: dict[str, dict[str, Any]] = {}
    masters: dict[str, Tensor] = {}
    groups = []
    gaps = ranks[0].get("param_alignment_paddings")
    for number, shapes in enumerate(layout):
        own_gaps = gaps[number] if gaps else [0] * len(shapes)
        weights = [rank[_WEIGHTS][number] for rank in ranks]
        masters |= dict(_cut(weights, shapes, own_gaps))
        options, states = zip(*(_group(rank, number) for rank in ranks))
        groups.append(options[0] | {"params": list(shapes)})
        for key, value in states[0].items():
            slices = [each[key] for each in states]
            values: dict[str, Any]
            if isinstance(value, Tensor) and value.ndim and key != "step":
                if value.ndim != 1 or len(value) < len(weights[0]):
                    raise TruestepError(
                        f"The {key!r} that DeepSpeed saved does not have a value for each element, "
                        "so it cannot be divided among the parameters. Load the weights alone."
                    )
                values = dict(_cut(slices, shapes, own_gaps))
            elif any(float(each) != float(value) for each in slices if key == "step"):
                raise ValueError("its ranks' files are from different steps")
            else:
                values = {n: value.clone() if isinstance(value, Tensor) else value for n in shapes}
            for name, item in values.items():
                state.setdefault(name, {})[key] = item
    return {"state": state, "param_groups": groups}, masters


def _group(rank: dict[str, Any], number: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of a group, and the state of a rank's slice of it."""
    base = rank[_BASE]
    if isinstance(base, list):  # An "elastic" checkpoint has no options.
        step = rank.get("base_optimizer_state_step")
        return {}, ({} if step is None else {"step": step}) | base[number]
    group = base["param_groups"][number]
    return options_of(group), base["state"].get(group["params"][0], {})


def _cut(
    slices: list[Tensor], shapes: dict[str, Any], gaps: list[int]
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter's part of the ranks' slices. Only one that spans two ranks is copied."""
    start, total = 0, sum(map(len, slices))
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        stop, offset, parts = start + math.prod(shape), 0, []
        for each in slices:
            if offset < stop and start < offset + len(each):
                parts.append(each.detach()[max(start - offset, 0) : stop - offset])
            offset += len(each)
        if stop > total:
            raise ValueError(f"its ranks' files end before {name} does")
        whole = parts[0] if len(parts) == 1 else torch.cat([slices[0].detach()[:0], *parts])
        yield name, whole.view(tuple(shape))
        start = stop + gap
