"""Sorting parameters by the dtypes, devices, shapes and strides of their tensors."""

from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.engine import Layout, StateShare, describe
from truestep.engine.survey import survey
from truestep.fuse.errors import Unfusable
from truestep.fuse.shapes import Guesses, dims_in_order, is_in_order
from truestep.fuse.structure import (
    GRAD,
    PARAM,
    PARAM_FIELD,
    KeyPath,
    Table,
    TensorSpec,
    grouped,
    slot_name,
)
from truestep.program import CELL, ELEMENTS, Axes
from truestep.strides import is_row_major
from truestep.torch_internals.distributed import is_dtensor, local_part
from truestep.trace import ParameterShape, ShapeUse

_ANSWERS_KEPT = 64  # beyond one for each parameter


class LayoutGroup(NamedTuple):
    specs: tuple[tuple[TensorSpec, Axes | None], ...]  # for each list of tensors
    members: list[int] | None  # None for all


class LayoutSorter:
    """Layouts seldom change, so it keeps its answers."""

    def __init__(self, guesses: Guesses) -> None:
        self._guesses = guesses
        self._known: dict[tuple[Any, ...], list[LayoutGroup]] = {}

    def sort(
        self, table: Table, paths: list[KeyPath], share: StateShare | None, use: ShapeUse
    ) -> list[LayoutGroup]:
        """By the tensors at `paths`, and by as much of the shape as the step is known to `use`."""
        numbers = survey([table[path] for path in paths]).numbers.reshape(len(paths), -1)
        key = (use, self._guesses.version, tuple(paths), numbers.tobytes())
        if key not in self._known:
            if len(self._known) >= _ANSWERS_KEPT + len(table[PARAM]):
                self._known.clear()
            self._known[key] = self._sort(table, paths, numbers, share, use)
        return self._known[key]

    def _sort(
        self,
        table: Table,
        paths: list[KeyPath],
        numbers: np.ndarray,
        share: StateShare | None,
        use: ShapeUse,
    ) -> list[LayoutGroup]:
        alike: dict[tuple[Any, Any], list[int]] = {}
        for members in grouped(map(tuple, numbers.T.tolist())):
            member = members[0]
            layouts = [
                _full_layout(table[path][member], table[PARAM][member], share) for path in paths
            ]
            for path, layout in zip(paths, layouts):
                problem = (
                    layout.fault or layout.needs_torch or "is complex" * layout.dtype.is_complex
                )
                if problem:
                    raise unfusable_tensor(table, path, problem.split(",")[0], member)
            param = layouts[PARAM_FIELD]
            specs = tuple(self._spec(*each, param) for each in zip(paths, layouts))
            own_use = ShapeUse.SHAPE if param.numel <= 1 else use
            if any(spec.dims for spec, _ in specs):
                own_use = max(own_use, ShapeUse.DIMENSIONS)
            # A dimension of size 1 broadcasts where no other does.
            seen = (None, tuple([size == 1 for size in param.shape]), param.shape)[own_use]
            alike.setdefault((specs, seen), []).extend(members)
        return [
            LayoutGroup(specs, sorted(members) if len(alike) > 1 else None)
            for (specs, _), members in alike.items()
        ]

    def _spec(self, path: KeyPath, layout: Layout, param: Layout) -> tuple[TensorSpec, Axes | None]:
        spec = TensorSpec(
            layout.dtype, layout.device, None, is_row_major(layout.shape, layout.strides)
        )
        is_beside = layout.device == param.device
        if is_beside and layout.shape == param.shape:
            return spec, ELEMENTS
        if layout.numel == 1:
            return spec._replace(shape=layout.shape), CELL
        dims = self._guesses.dims(param.shape, (path, layout.shape)) if is_beside else None
        if dims is None:
            return spec._replace(shape=layout.shape), None
        if is_in_order(dims, param.shape):
            dims = dims_in_order(layout.shape, param.shape, ParameterShape(param.shape))
        spec = spec._replace(dims=dims)
        return spec, spec.slot("", param.shape).axes


def _full_layout(tensor: torch.Tensor, parameter: torch.Tensor, share: StateShare | None) -> Layout:
    """A step sees full tensors, though this rank may hold only shards of them."""
    full: torch.Tensor | None
    if is_dtensor(tensor):
        layout, full = describe(local_part(tensor))[0], tensor
    else:
        layout, full = describe(tensor)[0], share.whole_like(parameter, tensor) if share else None
    if full is None:
        return layout
    return layout._replace(shape=tuple(full.shape), strides=full.stride())


def unfusable_tensor(table: Table, path: KeyPath, problem: str, member: int = 0) -> Unfusable:
    subject = {PARAM: "a parameter", GRAD: "a gradient"}.get(path) or slot_name(path)
    return Unfusable(f"{subject} {problem}", parameter=table[PARAM][member])
