"""Fitting one parameter's tensors to a program, or saying which of them does not fit."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from truestep.backends import Walk
from truestep.engine.layout import Layout
from truestep.errors import TruestepError
from truestep.program import CELL, ELEMENTS, GenericProgram, Program, Slot, verify
from truestep.program.stages import Stage


class Refused(TruestepError):
    """The engine cannot run a job on these tensors, and has changed nothing."""


class BadTensor(Exception):
    """A slot's tensor is wrong. The engine adds the parameter's name."""

    def __init__(self, slot: str, problem: str) -> None:
        self.slot = slot
        self.problem = problem


class Fit(NamedTuple):
    """What all parameters whose tensors have these layouts have in common, at any step."""

    program: Program
    device: torch.device
    layouts: dict[str, Layout]  # with a complex number as a pair of real ones
    positions: list[int]  # for each slot of the program, its place among the job's tensors
    start: int  # the place of the first element in the whole tensor
    host_slots: frozenset[str]  # scalar slots that lie on the CPU, while the parameter does not
    remote_slots: frozenset[str]  # shared slots that lie on another accelerator
    needs_torch: str  # why no kernel can take these tensors, or ""
    walks: dict[object, list[tuple[int, Walk]]]  # what `walks_of` has found

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layouts["param"].shape

    def walks_of(self, stage: Stage, slots: Mapping[str, Slot]) -> list[tuple[int, Walk]]:
        """The numbers of a stage's slots that are not visited in order, each with its walk."""
        if (key := (stage.program, stage.domain)) not in self.walks:
            self.walks[key] = [
                (index, walk)
                for index, slot in enumerate(stage.program.slots)
                if slot.axes is ELEMENTS and (walk := self.walk(slots[slot.name], stage))
            ]
        return self.walks[key]

    def walk(self, slot: Slot, stage: Stage) -> Walk | None:
        """How a stage visits a slot's or a temporary's tensor; None if in order."""
        if slot.block > 1:
            return None
        param, domain = self.layouts["param"], stage.domain
        layout = self.layouts.get(slot.name) or param.packed(slot.shape(self.shape, self.start))
        if slot.axes.step > 1:
            return layout.walk(layout)
        shape = self.shape if domain.step > 1 else domain.shape(self.shape)
        leader = (
            param if domain is ELEMENTS and not stage.program.has_blocks else param.packed(shape)
        )
        walk = layout.spread(slot, self.shape, shape).walk(leader)
        if domain.step == 1:
            return walk
        whole = walk or Walk((leader.numel,), (1,))
        return whole._replace(step=domain.step, first=-self.start % domain.step)


def fit_to(generic: GenericProgram, found: Mapping[str, Layout], start: int = 0) -> Fit:
    for name, layout in found.items():
        if layout.fault:
            raise BadTensor(name, layout.fault)
    param = found["param"]
    layouts = {name: layout.as_real() for name, layout in found.items()}
    program = generic.specialise({name: layout.dtype for name, layout in layouts.items()})
    verify(program)
    _check_dimensions(program, param)
    needs_torch = ""
    host: set[str] = set()
    remote: set[str] = set()
    for slot in program.slots:
        layout = found[slot.name]
        _check(slot, layout, param, start, slot.name in program.written)
        if layout.needs_torch:
            needs_torch = needs_torch or f"{slot_title(slot.name)} {layout.needs_torch}"
        if layout.device != param.device:
            (host if layout.device.type == "cpu" else remote).add(slot.name)
    positions = list(map(list(found).index, program.slot_index))
    elsewhere = frozenset(host), frozenset(remote)
    return Fit(program, param.device, layouts, positions, start, *elsewhere, needs_torch, {})


def _check_dimensions(program: Program, param: Layout) -> None:
    ndim, shaped = len(param.shape), [slot for slot in program.slots if slot.dims is not None]
    if param.dtype.is_complex and (shaped or program.samples):
        raise BadTensor("param", "is complex, but the update takes views of real tensors only")
    if param.dtype.is_complex and program.dimension_counts:
        raise BadTensor("param", "is complex, but the update takes rows of real tensors only")
    for count in program.dimension_counts - {ndim}:
        raise BadTensor("param", f"has {ndim} dimensions, but the update is for {count}")
    for slot in shaped:
        if any(d >= ndim for merged in slot.merged(ndim) for d in merged) or (
            math.prod(slot.shape(param.shape)) != math.prod(slot.axes.shape(param.shape))
        ):
            raise BadTensor(slot.name, f"is no view of a parameter of shape {param.shape}")


def _check(slot: Slot, layout: Layout, param: Layout, start: int, written: bool) -> None:
    elements, shape = not slot.axes.is_scalar, slot.shape(param.shape, start)
    dtype = slot.dtype.to_complex() if elements and param.dtype.is_complex else slot.dtype
    problem, advice = "", "load or make it for this parameter"
    if elements and layout.shape != shape:
        problem = f"has shape {layout.shape}, but the parameter has {param.shape}"
        problem += "" if shape == param.shape else f", so it must have {shape}"
    elif not elements and layout.numel != 1:
        problem = f"has shape {layout.shape}, but must hold one number"
    elif layout.dtype != dtype:
        problem = f"is {layout.dtype}, but the update needs {dtype}"
        advice = (
            "ts.move(model, dtype, optimizer=) converts a model with its state, and "
            "master_weights=True keeps float32 state for 16-bit weights"
        )
    elif layout.device != param.device and (
        elements or (slot.axes is CELL and layout.device.type != "cpu")
    ):
        problem = f"is on {layout.device}, but the parameter is on {param.device}"
        advice = "ts.move(model, device, optimizer=) moves a model with its state"
    if problem:
        raise BadTensor(slot.name, f"{problem}; {advice}")
    if slot.block > 1 and layout.walk(layout):
        raise BadTensor(slot.name, "is not contiguous; call contiguous() on it")
    if written and layout.overlaps_itself():
        raise BadTensor(slot.name, "has several elements at one address; clone() it")
    if written and layout.dtype.is_complex and "conjugated" in layout.needs_torch:
        raise BadTensor(slot.name, "is a conjugated view; call resolve_conj() on it")


def slot_title(name: str) -> str:
    return {"param": "the data", "grad": "the gradient"}.get(name, name)
