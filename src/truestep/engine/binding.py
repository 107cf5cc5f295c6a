"""Fitting one row of tensors to a program, or saying which of them does not fit."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from truestep.backends import Walk
from truestep.engine.job import Recipe
from truestep.engine.layout import Layout
from truestep.errors import TruestepError
from truestep.program import CELL, ELEMENTS, Program, Slot, verify


class Refused(TruestepError):
    """The engine cannot run a job on these tensors, and has changed nothing."""


class BadTensor(Exception):
    """A slot's tensor is wrong. The plan adds the parameter's name; a recipe may raise it too."""

    def __init__(self, slot: str, problem: str) -> None:
        self.slot = slot
        self.problem = problem


class Binding(NamedTuple):
    program: Program
    device: torch.device
    size: int
    walks: dict[int, Walk]
    host_slots: frozenset[str]
    remote_slots: frozenset[str]  # shared slots that lie on another accelerator
    needs_torch: str


def bind(recipe: Recipe, found: Mapping[str, Layout]) -> Binding:
    for name, layout in found.items():
        if layout.fault:
            raise BadTensor(name, layout.fault)
    param = found["param"]
    layouts = {name: layout.as_real() for name, layout in found.items()}
    program = recipe.specialise({name: layout.dtype for name, layout in layouts.items()})
    verify(program)
    leader = layouts["param"]
    walks, needs_torch = {}, ""
    host: set[str] = set()
    remote: set[str] = set()
    for index, slot in enumerate(program.slots):
        layout = found[slot.name]
        _check(slot, layout, param, slot.name in program.written)
        if layout.needs_torch:
            needs_torch = needs_torch or f"{slot_title(slot.name)} {layout.needs_torch}"
        if slot.axes is ELEMENTS:
            if walk := layouts[slot.name].walk(leader):
                walks[index] = walk
        elif layout.device != param.device:
            (host if layout.device.type == "cpu" else remote).add(slot.name)
    return Binding(
        program, param.device, leader.numel, walks, frozenset(host), frozenset(remote), needs_torch
    )


def _check(slot: Slot, layout: Layout, param: Layout, written: bool) -> None:
    elements = slot.axes is ELEMENTS
    dtype = slot.dtype.to_complex() if elements and param.dtype.is_complex else slot.dtype
    problem, advice = "", "load or make it for this parameter"
    if elements and layout.shape != param.shape:
        problem = f"has shape {layout.shape}, but the parameter has {param.shape}"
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
    if written and layout.overlaps_itself():
        raise BadTensor(slot.name, "has several elements at one address; clone() it")
    if written and layout.dtype.is_complex and "conjugated" in layout.needs_torch:
        raise BadTensor(slot.name, "is a conjugated view; call resolve_conj() on it")


def slot_title(name: str) -> str:
    return {"param": "the data", "grad": "the gradient"}.get(name, name)
