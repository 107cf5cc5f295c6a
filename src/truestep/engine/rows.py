"""Sorting the rows of jobs into groups of equal layouts, and binding each group once."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from truestep.backends import Combine
from truestep.backends.batch import Integers
from truestep.engine.binding import BadTensor, Binding, Refused, bind, slot_title
from truestep.engine.job import Job, Namer
from truestep.engine.layout import Layout, describe

_FITS_KEPT = 4096


class RowGroup(NamedTuple):
    """Rows of one job whose tensors have the same layouts."""

    job: int
    rows: Integers
    binding: Binding
    combine: Combine | None
    layouts: list[Layout]  # for each slot of the program
    places: Integers  # rows x slots: where each tensor is in the survey


class Fit(NamedTuple):
    """What all parameters with the same layouts have in common, at any step."""

    binding: Binding
    layouts: list[Layout]
    columns: list[int]  # for each slot of the program, its place among the job's tensors


def sort_rows(
    jobs: Sequence[Job], numbers: Integers, name: Namer, fits: dict[object, Fit]
) -> Iterator[RowGroup]:
    """In the order of their first rows. The work for each row is numpy's, not Python's.

    `fits` keeps the bindings for later plans, as when another set of parameters has gradients.
    """
    if len(fits) > _FITS_KEPT:
        fits.clear()
    start = 0
    for index, job in enumerate(jobs):
        count = len(job.tensors["param"])
        lengths = list(map(len, job.tensors.values()))
        assert {count, 1}.issuperset(lengths)
        *firsts, start = accumulate(lengths, initial=start)
        places = np.arange(count)[:, None] * np.equal(lengths, count) + firsts
        signatures = numbers[places] if count else places
        if job.pieces:
            combines = [id(job.pieces.combine_of(row)) for row in range(count)]
            signatures = np.column_stack([signatures, combines, job.pieces.starts])
        for rows in _equal_rows(signatures):
            first = int(rows[0])
            offset = job.pieces.starts[first] if job.pieces else 0
            key = job.recipe, offset, signatures[first, : len(lengths)].tobytes(), *job.tensors
            if (fit := fits.get(key)) is None:
                fit = fits[key] = _fit(job, first, offset, name)
            combine = job.pieces.combine_of(first) if job.pieces else None
            own = places[rows].take(fit.columns, 1)
            yield RowGroup(index, rows, fit.binding, combine, fit.layouts, own)


def _fit(job: Job, row: int, start: int, name: Namer) -> Fit:
    found = {slot: describe(each[row % len(each)])[0] for slot, each in job.tensors.items()}
    try:
        binding = bind(job.recipe, found, start)
    except BadTensor as bad:
        owner = name(job.parameters[row])
        raise Refused(f"{slot_title(bad.slot)} of {owner} {bad.problem}.") from None
    slots = binding.program.slot_index
    return Fit(binding, [found[slot] for slot in slots], list(map(list(found).index, slots)))


def _equal_rows(table: Integers) -> list[Integers]:
    if not len(table):
        return []
    order = np.lexsort(table.T)
    ordered = table[order]
    changes = (ordered[1:] != ordered[:-1]).any(axis=1).nonzero()[0] + 1
    parts = [order[start:end] for start, end in pairwise([0, *changes.tolist(), len(order)])]
    return sorted(parts, key=lambda rows: rows[0])
