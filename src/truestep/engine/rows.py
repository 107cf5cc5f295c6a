"""Sorting the rows of jobs into groups of equal layouts, and binding each group once."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from truestep.backends import Combine
from truestep.backends.batch import Integers
from truestep.engine.binding import BadTensor, Binding, Refused, bind, slot_title
from truestep.engine.job import Job, Namer
from truestep.engine.layout import Layout, describe


class RowGroup(NamedTuple):
    """Rows of one job whose tensors have the same layouts."""

    job: int
    rows: Integers
    binding: Binding
    combine: Combine | None
    layouts: list[Layout]  # for each slot of the program
    places: Integers  # rows x slots: where each tensor is in the survey


def sort_rows(jobs: Sequence[Job], numbers: Integers, name: Namer) -> Iterator[RowGroup]:
    """In the order of their first rows. The work for each row is numpy's, not Python's."""
    tensors = list(chain.from_iterable(c for job in jobs for c in job.tensors.values()))
    known: dict[int, Layout] = {}

    def layout_at(place: int) -> Layout:
        number = int(numbers[place])
        if number not in known:
            known[number] = describe(tensors[place])[0]
        return known[number]

    start = 0
    for index, job in enumerate(jobs):
        count = len(job.tensors["param"])
        lengths = np.array([len(column) for column in job.tensors.values()])
        assert ((lengths == count) | (lengths == 1)).all()
        places = start + np.cumsum(lengths) - lengths + np.outer(range(count), lengths == count)
        start += int(lengths.sum())
        signatures = numbers[places] if count else places
        if job.pieces:
            combines = [id(job.pieces.combine_of(row)) for row in range(count)]
            signatures = np.column_stack([signatures, combines, job.pieces.starts])
        for rows in _equal_rows(signatures):
            first = int(rows[0])
            found = dict(zip(job.tensors, map(layout_at, places[first].tolist())))
            try:
                binding = bind(job.recipe, found, job.pieces.starts[first] if job.pieces else 0)
            except BadTensor as bad:
                owner = name(job.parameters[first])
                raise Refused(f"{slot_title(bad.slot)} of {owner} {bad.problem}.") from None
            slots = list(binding.program.slot_index)
            columns = [list(job.tensors).index(slot) for slot in slots]
            combine = job.pieces.combine_of(first) if job.pieces else None
            layouts = [found[slot] for slot in slots]
            yield RowGroup(index, rows, binding, combine, layouts, places[rows][:, columns])


def _equal_rows(table: Integers) -> list[Integers]:
    if not len(table):
        return []
    order = np.lexsort(table.T)
    changes = np.flatnonzero((table[order[1:]] != table[order[:-1]]).any(axis=1)) + 1
    return sorted(np.split(order, changes), key=lambda rows: rows[0])
