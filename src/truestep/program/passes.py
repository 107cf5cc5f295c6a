"""Cutting a program into passes over the elements, at its reductions."""

from dataclasses import dataclass
from functools import lru_cache

from truestep.program.axes import CELL, ELEMENTS
from truestep.program.builder import fits, needed
from truestep.program.ir import Program
from truestep.program.operations import REDUCTIONS


@dataclass(frozen=True)
class Pass:
    """One sweep over the elements.

    `scalars` are computed once, in order; a reduction among them was made by an earlier pass.
    Then `elements` are computed in order, but those in `loads` are read from a slot: their own,
    or the one that an earlier pass stored them in. All loads come before the stores.
    """

    scalars: tuple[int, ...]
    elements: tuple[int, ...]
    loads: dict[int, str]
    stores: tuple[tuple[str, int], ...]
    reductions: tuple[int, ...]
    broadcast: tuple[int, ...]  # the scalars that meet the elements


@dataclass(frozen=True)
class Schedule:
    """The passes, and then `finish`, which has no elements: it stores cells and gives results.

    Cells change only there, so that every pass sees their old values.
    """

    passes: tuple[Pass, ...]
    finish: Pass
    reductions: tuple[int, ...]


@lru_cache(maxsize=1024)
def schedule(program: Program) -> Schedule:
    """Store each slot in the first pass after which nothing needs its old value.

    A later pass reloads what is stored by then and recomputes the rest, so no temporary exists.
    """
    nodes, slots = program.nodes, program.named_slots
    depth: list[int] = []
    for node in nodes:
        depth.append(max((depth[i] for i in node.inputs), default=0) + (node.op in REDUCTIONS))
    reductions = tuple(i for i, node in enumerate(nodes) if node.op in REDUCTIONS)
    waiting = {name: i for name, i in program.stores if slots[name].axes is ELEMENTS}
    count = max([depth[i] for i in reductions] + [depth[i] + 1 for i in waiting.values()] + [0])

    def reloadable(stores: dict[str, int]) -> dict[int, str]:
        return {
            i: name
            for name, i in stores.items()
            if not program.axes[i].is_scalar
            and not slots[name].reduction  # It holds a total, and not what it was given.
            and fits(nodes[i], slots[name].dtype, slots)
        }

    def gather(
        roots: list[int], reloads: dict[int, str], stores: dict[str, int], made: tuple[int, ...]
    ) -> Pass:
        skip = [] if program.skip is None else [program.skip]
        used = needed(nodes, roots + skip, [*reloads, *reductions])
        scalars = tuple(i for i in used if program.axes[i].is_scalar)
        elements = tuple(i for i in used if not program.axes[i].is_scalar)
        loads = {
            i: reloads.get(i, nodes[i].attribute)
            for i in elements
            if i in reloads or nodes[i].op == "load"
        }
        operands = {j for i in (*elements, *made) if i not in loads for j in nodes[i].inputs}
        broadcast = tuple(i for i in scalars if i in operands or i in stores.values())
        return Pass(scalars, elements, loads, tuple(stores.items()), made, broadcast)

    passes = []
    reloads: dict[int, str] = {}
    for index in range(count):
        now = {name: i for name, i in waiting.items() if depth[i] <= index}
        while True:
            later = [i for name, i in waiting.items() if name not in now]
            later += [nodes[i].inputs[0] for i in reductions if depth[i] > index + 1]
            at_hand = reloads | reloadable(now)
            still_read = {
                nodes[i].attribute
                for i in needed(nodes, later, [*at_hand, *reductions])
                if nodes[i].op == "load" and i not in at_hand
            }
            if not still_read & now.keys():
                break
            now = {name: i for name, i in now.items() if name not in still_read}
        made = tuple(i for i in reductions if depth[i] == index + 1)
        roots = [*now.values(), *(nodes[i].inputs[0] for i in made)]
        passes.append(gather(roots, reloads, now, made))
        reloads = at_hand
        waiting = {name: i for name, i in waiting.items() if name not in now}

    cells = {name: i for name, i in program.stores if slots[name].axes is CELL}
    finish = gather([*cells.values(), *program.results], {}, cells, ())
    return Schedule(tuple(passes), finish, reductions)
