"""The look at every tensor that each step begins with, and the note to autograd that it ends with.

Users replace data, gradients and state between steps, so nothing is remembered about a tensor.
The work is native code where a self-test shows that it reads this torch rightly, and Python
otherwise, or for a step with any tensor out of the ordinary.
"""

from collections.abc import Iterable
from functools import cache
from itertools import chain, repeat
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from truestep.backends import Unavailable
from truestep.backends.batch import Integers
from truestep.engine.layout import PLAIN_TYPES, Layout, describe
from truestep.environment import variable
from truestep.torch_internals import memory_layout
from truestep.torch_internals.modes import unobserved
from truestep.torch_internals.recording import shares_storage

if TYPE_CHECKING:
    from truestep.backends.cpu.checks import NativeChecks

Lists = list[list[torch.Tensor]]

_MANY = 32

_checks_variable = variable("TRUESTEP_CHECKS")


class Survey(NamedTuple):
    """An int64 for each tensor of each list, as bytes, which are quick to compare and to hash."""

    layouts: bytes  # equal numbers mean equal layouts, at any step
    addresses: bytes
    versions: bytes | None = None  # the addresses of autograd's counters, from the native checks

    @property
    def numbers(self) -> Integers:
        return np.frombuffer(self.layouts, np.int64)

    @property
    def pointers(self) -> Integers:
        return np.frombuffer(self.addresses, np.int64)


# The Python checks number the layouts below 0, so that they never meet the native ones' numbers.
_numbers: dict[Layout, int] = {}
# For each kind of ordinary tensor: its number, its extent and its item size, as three int64.
_facts: dict[object, bytes] = {}
_basics = attrgetter("dtype", "device", "shape", "layout")


def survey(lists: Lists) -> Survey:
    native = native_checks()
    found = native.survey(lists) if native else None
    if found is not None:
        return Survey(*found)
    parts = [_in_bulk(tensors) or _one_by_one(tensors) for tensors in lists]
    numbers, pointers = (_integers(chain.from_iterable(p[i] for p in parts)) for i in range(2))
    return Survey(numbers.tobytes(), pointers.tobytes())


def _integers(values: Iterable[int]) -> Integers:
    return np.fromiter(values, dtype=np.int64)


def _number(layout: Layout) -> int:
    return _numbers.setdefault(layout, -id(layout))


def _one_by_one(tensors: list[torch.Tensor]) -> tuple[list[int], list[int]]:
    found = list(map(describe, tensors))
    return [_number(layout) for layout, _ in found], [pointer for _, pointer in found]


def _in_bulk(tensors: list[torch.Tensor]) -> tuple[list[int], list[int]] | None:
    """The same for ordinary tensors, without a Python call for each; else None."""
    tensor = torch.Tensor
    if not set(map(type, tensors)).issubset(PLAIN_TYPES):
        return None
    try:
        methods = (_basics, tensor.stride, tensor.is_neg, tensor.is_conj)
        keys = list(zip(*(map(method, tensors) for method in methods)))
        facts = list(map(_facts.get, keys, repeat(b"")))
        if not all(facts):
            for key, sample in dict(zip(keys, tensors)).items():
                if not (layout := describe(sample)[0]).addressable:
                    return None
                _facts[key] = _integers((_number(layout), layout.extent, sample.itemsize)).tobytes()
            facts = list(map(_facts.__getitem__, keys))
        pointers = list(map(tensor.data_ptr, tensors))
        room = _integers(map(torch.UntypedStorage.nbytes, map(tensor.untyped_storage, tensors)))
    except RuntimeError:
        return None
    numbers, extents, item_sizes = np.frombuffer(b"".join(facts), np.int64).reshape(-1, 3).T
    ends = _integers(map(tensor.storage_offset, tensors)) * item_sizes + extents  # type: ignore[arg-type]
    if ((extents > 0) & ((ends > room) | (_integers(pointers) == 0))).any():
        return None
    return numbers.tolist(), pointers


def native_layouts(tensors: list[torch.Tensor]) -> bytes | None:
    """The layout numbers of many tensors, where those come quicker than a look from Python."""
    native = native_checks() if len(tensors) > _MANY else None
    found = native.survey([tensors]) if native else None
    return None if found is None else found[0]


def prefetch_gradients(parameters: list[torch.Tensor]) -> None:
    """Bring what `.grad` reads into the cache, many at a time. It changes nothing."""
    if len(parameters) > _MANY and (native := native_checks()):
        native.prefetch_gradients([parameters])


def sharing_storage(tensors: list[torch.Tensor]) -> set[int]:
    """The places of the tensors whose storage another tensor uses too."""
    native = native_checks() if len(tensors) > _MANY else None
    if native is None or (counts := native.storage_users(tensors)) is None:
        return shares_storage(tensors)
    doubtful = (np.frombuffer(counts, np.int64) > 1).nonzero()[0].tolist()
    found = shares_storage([tensors[place] for place in doubtful]) if doubtful else ()
    return {doubtful[place] for place in found}


def advance_versions(versions: bytes, places: bytes) -> None:
    """`increment_version` on the tensors at these places of a native survey."""
    native = _tested_native_checks()
    assert native is not None
    native.bump(versions, places)


def native_checks() -> "NativeChecks | None":
    return None if _checks_variable() == "python" else _tested_native_checks()


@cache
def _tested_native_checks() -> "NativeChecks | None":
    with unobserved(), torch.inference_mode(False), torch.device("cpu"):
        layout = memory_layout.find()
        if layout is None:
            return None
        try:
            from truestep.backends.cpu.checks import NativeChecks

            native = NativeChecks(layout)
        except (ImportError, OSError, Unavailable):
            return None
        return native if _agrees_with_python(native) else None


def _agrees_with_python(native: "NativeChecks") -> bool:
    base = torch.zeros(4, 6)
    ordinary = [
        base, base.clone(), torch.nn.Parameter(base.clone()), base.t(), base[1:], base[:, ::2],
        base[0, 1], base[:0], base.view(2, 2, 3, 1, 2), base[:1].expand(4, 6),
        base.double(), base.bfloat16(), base.half(), base.view(torch.int32),
        base.view(torch.complex64),
    ]  # fmt: skip
    found = native.survey([ordinary[:3], ordinary[3:]])
    layouts, pointers = zip(*map(describe, ordinary))
    if found is None or Survey(*found).pointers.tolist() != list(pointers):
        return False
    numbers = Survey(*found).numbers.tolist()
    if len(set(zip(numbers, layouts))) != len(set(numbers)):
        return False

    freed, shrunk = torch.zeros(4), torch.zeros(4)
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(15)
    odd = [freed, shrunk, torch.empty(4, device="meta"), torch.ones(4).to_sparse()]
    negated, copy_on_write = memory_layout.special_tensors()
    if any(native.survey([[tensor]]) is not None for tensor in [*odd, copy_on_write]):
        return False
    pair = native.survey([[negated, torch.ones(4)]])
    if pair is None or pair[0][:8] == pair[0][8:]:
        return False

    alone = torch.zeros(1)
    for count in (1, 2):
        views = [alone] if count == 1 else [alone, alone.detach()]
        if native.storage_users(views) != _integers([count] * count).tobytes():
            return False

    before = memory_layout.version_of(base)
    native.bump(found[2], _integers([0]).tobytes())
    return memory_layout.version_of(base) == before + 1
