"""The per-step look at every tensor, as native code that reads torch's own records.

`survey` gives each tensor its address and a number that stands for its whole description:
dtype, device, dispatch keys, sizes and strides. It takes only ordinary tensors that lie inside
their storage, and gives up on anything else, which the Python checks then judge. The functions
hold the GIL, so no tensor changes under them.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch

from truestep.backends.cpu.jit import Module, address_of
from truestep.backends.cpu.tables import read
from truestep.torch_internals.memory_layout import INLINE_DIMENSIONS, MemoryLayout

Lists = list[list[torch.Tensor]]

# The table of distinct descriptions is never emptied, so a number keeps its meaning.
CAPACITY = 1 << 15
_PROBES = 64
_WORDS = 16  # of one description
_LEAD = 6  # tensors between two stages of the look-ahead
_TYPE_AT = object.__basicsize__ // 8 - 1  # the word of a Python object that points to its type
# A storage's one-byte flags that forbid raw access, such as those for copy-on-write.
_WARY_FLAGS = 0x00FFFFFFFF0000FF


def _is_plain(name: str) -> str:
    """Sets `%name.plain` to whether the object `%name` is exactly a Tensor or a Parameter."""
    return f"""{read(f"{name}.type", f"%{name}", _TYPE_AT)}
  %{name}.tensor = icmp eq i64 %{name}.type, {id(torch.Tensor)}
  %{name}.parameter = icmp eq i64 %{name}.type, {id(torch.nn.Parameter)}
  %{name}.plain = or i1 %{name}.tensor, %{name}.parameter"""


def _look_ahead(path: Sequence[int], lines: Sequence[int]) -> str:
    """Prefetch the records of the tensors to come, each a step further down `path` as it nears.

    A step's time goes in waiting for these: the last kernel has pushed them all out of the cache.
    `lines` has the number of cache lines to fetch of the object and of each record on the path.
    """
    text = ""
    for depth, count in enumerate(lines):
        name, done = f"ahead{depth}", f"ahead{depth}.done"
        text += f"""
  %{name}.wanted = add i64 %i, {_LEAD * (len(lines) - depth)}
  %{name}.index = call i64 @llvm.smin.i64(i64 %{name}.wanted, i64 %item.last)
  %{name} = call ptr @PyList_GetItem(ptr %list, i64 %{name}.index)"""
        record = f"%{name}"
        for link, offset in enumerate(path[:depth]):
            test = f"%{name}.{link}.valid = icmp ne ptr {record}, null"
            text += f"""
  {test if link else _is_plain(name)}
  br i1 %{name}.{f"{link}.valid" if link else "plain"}, label %{name}.{link}.go, label %{done}
{name}.{link}.go:
  {read(f"{name}.{link}", record, offset, "ptr")}"""
            record = f"%{name}.{link}"
        for line in range(count):
            text += f"""
  %{name}.line{line} = getelementptr i8, ptr {record}, i64 {64 * line}
  call void @llvm.prefetch.p0(ptr %{name}.line{line}, i32 0, i32 3, i32 1)"""
        text += f"\n  br label %{done}\n{done}:"
    return text


def _each_tensor(name: str, parameters: str, layout: MemoryLayout, ahead: str, body: str) -> str:
    """A function that runs `body` for tensor `%n` of a list of lists; 0 where it has to give up."""
    return f"""
define i64 @{name}(ptr %lists{parameters}) {{
entry:
  %list.count = call i64 @PyList_Size(ptr %lists)
  br label %list.head
list.head:
  %c = phi i64 [0, %entry], [%c.next, %item.head]
  %n.start = phi i64 [0, %entry], [%n, %item.head]
  %more.lists = icmp slt i64 %c, %list.count
  br i1 %more.lists, label %list.body, label %done
list.body:
  %list = call ptr @PyList_GetItem(ptr %lists, i64 %c)
  %c.next = add i64 %c, 1
  %item.count = call i64 @PyList_Size(ptr %list)
  %item.last = sub i64 %item.count, 1
  br label %item.head
item.head:
  %i = phi i64 [0, %list.body], [%i.next, %item.done]
  %n = add i64 %n.start, %i
  %more.items = icmp slt i64 %i, %item.count
  br i1 %more.items, label %item.body, label %list.head
item.body:{ahead}
  %object = call ptr @PyList_GetItem(ptr %list, i64 %i)
  {_is_plain("object")}
  br i1 %object.plain, label %plain, label %give.up
plain:
  {read("impl", "%object", layout.impl, "ptr")}
{body}
item.done:
  %i.next = add i64 %i, 1
  br label %item.head
give.up:
  ret i64 0
done:
  ret i64 1
}}
"""


def _dimension(d: int, layout: MemoryLayout) -> str:
    reach = f"%reach{d - 1}" if d else "%offset"
    return f"""
  %has{d} = icmp ugt i64 %dimensions, {d}
  {read(f"raw.size{d}", "%impl", layout.dimensions + 1 + d)}
  {read(f"raw.stride{d}", "%impl", layout.dimensions + 1 + INLINE_DIMENSIONS + d)}
  %size{d} = select i1 %has{d}, i64 %raw.size{d}, i64 1
  %stride{d} = select i1 %has{d}, i64 %raw.stride{d}, i64 0
  %last{d} = sub i64 %size{d}, 1
  %span{d} = mul i64 %last{d}, %stride{d}
  %reach{d} = add i64 {reach}, %span{d}"""


def _survey(layout: MemoryLayout) -> str:
    axes = range(INLINE_DIMENSIONS)
    record = [
        "%keys",
        "%kind",
        "%dimensions",
        *(f"%{w}{d}" for d in axes for w in ("size", "stride")),
    ]
    hashing = "".join(
        f"""
  %term{k} = mul i64 {word}, {(0x9E3779B97F4A7C15 * (2 * k + 1) ** 3) % 2**63 | 1}
  %hash{k + 1} = add i64 %hash{k}, %term{k}"""
        for k, word in enumerate(record)
    )
    comparing = "".join(
        f"""
  {read(f"known{k}", "%entry.at", k)}
  %differs{k} = xor i64 %known{k}, {word}
  %any{k + 1} = or i64 %any{k}, %differs{k}"""
        for k, word in enumerate(record)
    )
    storing = "".join(f"\n  store i64 {word}, ptr %known{k}.at" for k, word in enumerate(record))
    body = f"""
  {read("storage", "%impl", layout.storage, "ptr")}
  {read("dimensions", "%impl", layout.dimensions)}
  %has.storage = icmp ne ptr %storage, null
  %is.inline = icmp ule i64 %dimensions, {INLINE_DIMENSIONS}
  %readable = and i1 %has.storage, %is.inline
  br i1 %readable, label %describe, label %give.up
describe:
  {read("offset", "%impl", layout.offset)}
  {read("numel", "%impl", layout.numel)}
  {read("raw.kind", "%impl", layout.kind)}
  {read("keys", "%impl", layout.keys)}
  {read("data", "%storage", layout.data)}
  {read("capacity", "%storage", layout.capacity)}
  {read("flags", "%storage", layout.capacity + 1)}
  %kind = and i64 %raw.kind, {2**40 - 1}
  %code = and i64 %kind, 65535
  %item.size.at = getelementptr i8, ptr %item.sizes, i64 %code
  %item.byte = load i8, ptr %item.size.at
  %item.size = zext i8 %item.byte to i64
{"".join(_dimension(d, layout) for d in axes)}
  %end = add i64 %reach{axes[-1]}, 1
  %bytes = mul i64 %end, %item.size
  %within = icmp sle i64 %bytes, %capacity
  %allocated = icmp ne i64 %data, 0
  %present = and i1 %within, %allocated
  %is.empty = icmp eq i64 %numel, 0
  %fits = or i1 %present, %is.empty
  %care = and i64 %flags, {_WARY_FLAGS}
  %carefree = icmp eq i64 %care, 0
  %sized = icmp ne i64 %item.size, 0
  %usable = and i1 %carefree, %sized
  %ordinary = and i1 %fits, %usable
  %skipped = mul i64 %offset, %item.size
  %address = add i64 %data, %skipped
  %pointer = select i1 %is.empty, i64 0, i64 %address
  %pointer.at = getelementptr i64, ptr %pointers, i64 %n
  store i64 %pointer, ptr %pointer.at
  {read("version", "%impl", layout.version, "ptr")}
  %version.out = getelementptr ptr, ptr %versions, i64 %n
  store ptr %version, ptr %version.out
  call void @llvm.prefetch.p0(ptr %version, i32 0, i32 3, i32 1)
  %hash0 = add i64 0, 0{hashing}
  %home = lshr i64 %hash{len(record)}, 40
  br i1 %ordinary, label %probe, label %give.up
probe:
  %tries = phi i64 [0, %describe], [%tries.next, %taken]
  %unwrapped = add i64 %home, %tries
  %number = and i64 %unwrapped, {CAPACITY - 1}
  %entry.at = getelementptr [{_WORDS} x i64], ptr %table, i64 %number
  %number.at = getelementptr i64, ptr %numbers, i64 %n
  store i64 %number, ptr %number.at
  %any0 = add i64 0, 0{comparing}
  %same = icmp eq i64 %any{len(record)}, 0
  br i1 %same, label %item.done, label %other
other:
  %is.free = icmp eq i64 %known0, 0
  br i1 %is.free, label %insert, label %taken
insert:{storing}
  br label %item.done
taken:
  %tries.next = add i64 %tries, 1
  %patient = icmp slt i64 %tries.next, {_PROBES}
  br i1 %patient, label %probe, label %give.up"""
    parameters = ", ptr %table, ptr %item.sizes, ptr %numbers, ptr %pointers, ptr %versions"
    ahead = _look_ahead([layout.impl, layout.storage], [1, 4, 2])
    return _each_tensor("survey", parameters, layout, ahead, body)


def _bump(layout: MemoryLayout) -> str:
    return f"""
define i64 @bump(ptr %versions, ptr %places, i64 %count) {{
entry:
  br label %head
head:
  %i = phi i64 [0, %entry], [%i.next, %body], [%i.next, %advance]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %body, label %done
body:
  %i.next = add i64 %i, 1
  %place.at = getelementptr i64, ptr %places, i64 %i
  %place = load i64, ptr %place.at, align 1
  %version.at = getelementptr ptr, ptr %versions, i64 %place
  %version = load ptr, ptr %version.at, align 1
  %counts = icmp ne ptr %version, null
  br i1 %counts, label %advance, label %head
advance:
  %counter = getelementptr i64, ptr %version, i64 {layout.counter}
  atomicrmw add ptr %counter, i32 1 monotonic
  br label %head
done:
  ret i64 1
}}
"""


def _prefetch_gradients(layout: MemoryLayout) -> str:
    path = [layout.impl, layout.storage + 1, layout.grad, layout.python_object]
    ahead = _look_ahead(path, [1, 4, 2, 4, 1])
    return _each_tensor("prefetch_gradients", "", layout, ahead, "  br label %item.done")


def _storage_users(layout: MemoryLayout) -> str:
    """A storage's reference count is the low half of its second word."""
    body = f"""
  {read("storage", "%impl", layout.storage, "ptr")}
  %has.storage = icmp ne ptr %storage, null
  br i1 %has.storage, label %count, label %give.up
count:
  {read("counts", "%storage", 1)}
  %users = and i64 %counts, {2**32 - 1}
  %users.at = getelementptr i64, ptr %found, i64 %n
  store i64 %users, ptr %users.at
  br label %item.done"""
    ahead = _look_ahead([layout.impl, layout.storage], [1, 1, 1])
    return _each_tensor("storage_users", ", ptr %found", layout, ahead, body)


class NativeChecks:
    def __init__(self, layout: MemoryLayout) -> None:
        for name in ("PyList_Size", "PyList_GetItem"):
            llvm.add_symbol(name, address_of(getattr(ctypes.pythonapi, name)))
        self._module = Module(
            "declare i64 @PyList_Size(ptr)\ndeclare ptr @PyList_GetItem(ptr, i64)\n"
            + _survey(layout)
            + _bump(layout)
            + _prefetch_gradients(layout)
            + _storage_users(layout)
        )
        self._table = np.zeros((CAPACITY, _WORDS), dtype=np.int64)
        self._item_sizes = np.zeros(1 << 16, dtype=np.uint8)
        self._item_sizes[list(layout.item_sizes)] = list(layout.item_sizes.values())
        self._tables: Sequence[int] = (self._table.ctypes.data, self._item_sizes.ctypes.data)
        word, address = ctypes.c_int64, ctypes.c_void_p

        def function(name: str, *parameters: Any) -> Any:
            return ctypes.PYFUNCTYPE(word, *parameters)(self._module.address(name))

        self._survey = function("survey", ctypes.py_object, *[address] * 5)
        self._bump = function("bump", address, address, word)
        self._storage_users = function("storage_users", ctypes.py_object, address)
        self.prefetch_gradients = function("prefetch_gradients", ctypes.py_object)

    def survey(self, lists: Lists) -> tuple[bytes, bytes, bytes] | None:
        """Each tensor's description number, its address and its version counter's, as int64.

        None if any tensor is out of the ordinary.
        """
        size = 8 * sum(map(len, lists))
        found = bytes(size), bytes(size), bytes(size)  # filled before anything else sees them
        return found if self._survey(lists, *self._tables, *found) else None

    def storage_users(self, tensors: list[torch.Tensor]) -> bytes | None:
        """The reference count of each tensor's storage, as int64."""
        found = bytes(8 * len(tensors))
        return found if self._storage_users([tensors], found) else None

    def bump(self, versions: bytes, places: bytes) -> None:
        """Advance the version counters at these places of a survey, whose tensors still live."""
        self._bump(versions, places, len(places) // 8)
