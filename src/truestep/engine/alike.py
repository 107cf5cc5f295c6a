"""Sorting the members of jobs by the layouts of their tensors, and checking each sort once."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from truestep.backends import Combine
from truestep.backends.batch import Integers
from truestep.engine.fit import BadTensor, Fit, Refused, fit_to, slot_title
from truestep.engine.job import Job, Namer
from truestep.engine.layout import describe

_FITS_KEPT = 4096


class Alike(NamedTuple):
    """Members of one job whose tensors have the same layouts."""

    job: int
    members: Integers
    fit: Fit
    combine: Combine | None
    places: Integers  # members x slots: where each tensor is in the survey


def sort_members(
    jobs: Sequence[Job], numbers: Integers, name: Namer, fits: dict[object, Fit]
) -> Iterator[Alike]:
    """In the order of their first members. The work for each member is numpy's, not Python's.

    `fits` keeps what was checked for later steps, as when another set of parameters has gradients.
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
            combines = [id(job.pieces.combine_of(member)) for member in range(count)]
            signatures = np.column_stack([signatures, combines, job.pieces.starts])
        for members in _equal_members(signatures):
            first = int(members[0])
            offset = job.pieces.starts[first] if job.pieces else 0
            key = job.program, offset, signatures[first, : len(lengths)].tobytes(), *job.tensors
            if (fit := fits.get(key)) is None:
                fit = fits[key] = _fit(job, first, offset, name)
            combine = job.pieces.combine_of(first) if job.pieces else None
            own = places[members].take(fit.positions, 1)
            yield Alike(index, members, fit, combine, own)


def _fit(job: Job, member: int, start: int, name: Namer) -> Fit:
    found = {slot: describe(each[member % len(each)])[0] for slot, each in job.tensors.items()}
    try:
        return fit_to(job.program, found, start)
    except BadTensor as bad:
        owner = name(job.parameters[member])
        raise Refused(f"{slot_title(bad.slot)} of {owner} {bad.problem}.") from None


def _equal_members(table: Integers) -> list[Integers]:
    if not len(table):
        return []
    order = np.lexsort(table.T)
    ordered = table[order]
    changes = (ordered[1:] != ordered[:-1]).any(axis=1).nonzero()[0] + 1
    parts = [order[start:end] for start, end in pairwise([0, *changes.tolist(), len(order)])]
    return sorted(parts, key=lambda members: members[0])
