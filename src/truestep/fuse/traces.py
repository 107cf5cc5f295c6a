"""What one run of a step has done to one parameter, read from its stand-ins and its state."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch

from truestep.fuse.buckets import Bucket
from truestep.fuse.errors import (
    BETWEEN_PARAMETERS,
    KEEPS_LIST,
    POSITION,
    WITH_AUTOGRAD,
    NeedsRealParameters,
    Unfusable,
)
from truestep.fuse.numbers import Number
from truestep.fuse.shapes import dims_in_order
from truestep.fuse.structure import (
    CONTAINERS,
    GRAD_FIELD,
    PARAM_FIELD,
    PLAIN,
    Container,
    KeyPath,
    Leaf,
    TensorSpec,
    Tree,
    Trees,
    keys_of,
    same,
    slot_name,
)
from truestep.fuse.symbols import Derived, Memory, Order, Owner, Reshape, Symbol, TensorInfo
from truestep.fuse.traps import Trap
from truestep.fuse.watch import Run
from truestep.fuse.watch.loops import Position
from truestep.fuse.watch.notes import Closed, Owned
from truestep.fuse.watch.totals import real
from truestep.trace import Dims, ParameterShape, ShapeUse, Untraceable

_leaf = cache(Leaf)
_SHARES_MEMORY = "it makes two of a parameter's tensors share memory"
_OTHER_SHAPE = "it keeps a view of another shape in a parameter's state"
_ODD_SHAPE = "it keeps state whose shape is not made of the parameter's dimensions"


class OldMemory(NamedTuple):
    """The memory that a field had before `.data` or `.grad` was assigned, to it or from it."""

    field: int
    node: int | None  # what the step has written to it
    home: Leaf | None  # the field or the new tensor that has this memory now
    # The step has written to the result of one of these. `node` holds if they have all copied.
    reshapes: frozenset[Reshape] = frozenset()


class Effects(NamedTuple):
    """The part of a trace that decides the program. Its nodes are those of the shared graph."""

    branches: tuple[tuple[int, bool], ...] = ()  # each condition, and its outcome
    written: tuple[int | None, ...] = ()  # what each field holds now, where that is something new
    states: Trees = ()
    new_tensors: tuple[tuple[int, TensorSpec], ...] = ()
    numbers: tuple[tuple[int, type], ...] = ()
    rebound: tuple[int, ...] = ()  # the fields whose tensor has been given other `.data`
    moved: tuple[int, ...] = ()  # and those whose tensor is now a new one, or the new gradient
    old_memories: tuple[OldMemory, ...] = ()
    # The `.data` of the gradient, if that is replaced after it got other data, or by its alias.
    lost_grad: OldMemory | None = None
    used_after: tuple[int, ...] = ()  # for each field; see `Memory`
    replaces_grad: bool = False
    drops_grad: bool = False
    traps: tuple[Trap, ...] = ()
    # The `TensorInfo.order` of each new tensor, and of each field that has got other memory.
    orders: tuple[tuple[Leaf, Order], ...] = ()

    @property
    def choices(self) -> tuple[bool, ...]:
        return tuple([outcome for _, outcome in self.branches])


class Trace(NamedTuple):
    effects: Effects
    scalars: list[float]  # the arguments of the program
    values: list[Any]  # the plain values in the state
    forks: Sequence[int] = ()  # see `Owner`

    def equals(self, other: "Trace") -> bool:
        return (
            self.effects == other.effects
            and same(self.scalars, other.scalars)
            and same(self.values, other.values)
        )


Paths = list[Trace]  # one for each way through the step's branches on the data


def _used_after(memory: Memory) -> int:
    """Bits are only ever added, so the largest value has them all."""
    if memory.may_alias is None:
        return memory.used_after
    return max(each.used_after for each in memory.may_alias)


class TraceReader:
    """Serves one `read`. `given` are the objects that stood for the owner's fields.

    `seen` gets the ids of the containers in the state, and serves all readers of one run.
    """

    def __init__(
        self, run: Run, seen: set[int], owner: Owner, bucket: Bucket, given: list[Any]
    ) -> None:
        self._recorder = run.recorder
        self._shadow = run.shadow
        self._seen = seen
        self._shared = bucket.values
        self._owner = owner
        self._structure = bucket.structure
        self._given = given
        self._tracked_grad = given[GRAD_FIELD] if bucket.requires_grad[GRAD_FIELD] else None
        self._new_tensors: dict[Memory, tuple[int, TensorSpec]] = {}
        self._orders: list[tuple[Leaf, Order]] = []
        self._numbers: list[tuple[int, type]] = []
        self._values: list[Any] = []
        self._taken: dict[Memory, int] = {}  # the new memory of a field, and that field
        self._placed = {id(owner.grad)}  # the objects that are the gradient or a new tensor
        self._path: KeyPath = ()  # of the item of the state that is being read

    def read(self, states: list[Any]) -> Trace:
        owner, recorder = self._owner, self._recorder
        fields, loads = self._structure.fields, owner.graph.loads
        in_place = [None if m.node == load else m.node for m, load in zip(owner.memories, loads)]
        used_after = tuple(map(_used_after, owner.memories))
        written, (rebound, replaces_grad) = in_place.copy(), self._read_assignments()
        for memory, field in self._taken.items():
            written[field] = memory.node
        for index, node in enumerate(written):
            if isinstance(node, str):
                recorder.stop(node)
            if node is not None and (axes := fields[index].axes) is not None:
                written[index] = owner.graph.narrowed(node, axes)
        trees: list[Any] = []
        for which, state in enumerate(states):
            self._path = (which,)
            if state is not None and type(state) is not dict:
                recorder.stop("a parameter's state is not a dict")
            trees.append(None if state is None else self._tree(state))
        effects = Effects(
            tuple(owner.branches.items()),
            tuple(written),
            tuple(trees),
            tuple(self._new_tensors.values()),
            tuple(self._numbers),
            rebound,
            tuple(self._moved()) if self._taken else (),
            tuple(self._old_memories(in_place)) if self._taken else (),
            self._lost_grad() if GRAD_FIELD in rebound or not replaces_grad else None,
            used_after,
            replaces_grad,
            self._structure.has_grad and owner.grad is None,
            tuple(owner.traps),
            tuple(self._orders),
        )
        return Trace(effects, owner.scalars, self._values, owner.forks)

    def _read_assignments(self) -> tuple[tuple[int, ...], bool]:
        """The fields whose `.data` has been assigned, and whether there is a new gradient."""
        owner, given, fields = self._owner, self._given, self._structure.fields
        grad = None if owner.grad is None else self._checked_grad(owner.grad)
        has_other_grad = grad is not None and grad is not given[GRAD_FIELD]
        rebound = [
            field
            for field in range(len(fields) if owner.has_set_data else 0)
            if not fields[field].is_float
            and self._symbol(given[field]).memory is not owner.memories[field]
        ]
        tensors = {field: given[field] for field in rebound}
        if has_other_grad:
            tensors[GRAD_FIELD] = grad
        # In this order, the state may take the memory that the parameter or gradient gives up.
        changed = [field for field in sorted(tensors) if self._takes_memory(field, tensors[field])]
        return tuple(rebound), has_other_grad and GRAD_FIELD in changed

    def _moved(self) -> Iterator[int]:
        return (field for field, item in enumerate(self._given) if id(item) in self._placed)

    def _old_memories(self, in_place: list[Any]) -> Iterator[OldMemory]:
        owner = self._owner
        for field, (memory, node) in enumerate(zip(owner.memories, in_place)):
            if isinstance(node, str):
                reshapes, node = owner.reshaped[field]
                yield OldMemory(
                    field, None if node == owner.graph.loads[field] else node, None, reshapes
                )
            elif memory.field is None or memory in self._taken:
                yield OldMemory(field, node, self._new_home(memory))

    def _new_home(self, memory: Memory) -> Leaf | None:
        if memory in self._taken:
            return _leaf("field", self._taken[memory])
        new_tensors = list(self._new_tensors)
        return _leaf("new", new_tensors.index(memory)) if memory in new_tensors else None

    def _lost_grad(self) -> OldMemory | None:
        if self._owner.grad is None or self._owner.grad is self._given[GRAD_FIELD]:
            return None
        symbol = self._symbol(self._given[GRAD_FIELD])
        home, field = self._new_home(symbol.memory), symbol.memory.field
        if home is None and field is not None:
            home = _leaf("alias", field)
        return OldMemory(GRAD_FIELD, self._recorder.node_of(symbol), home)

    def _stop(self, reason: str, kind: type[Exception] = Unfusable) -> NoReturn:
        """The step is over, so there is a key to name but no line."""
        where = f", at {slot_name(self._path)}" if len(self._path) > 1 else ""
        self._recorder.stop(reason + where, kind)

    def _symbol(self, thing: Any) -> Symbol:
        recorder = self._recorder
        symbol = recorder.symbol_of(thing)
        if symbol is None:
            if type(thing) is Position:
                recorder.blamed = thing.made_at
                recorder.stop(POSITION, NeedsRealParameters)
            if not isinstance(thing, torch.Tensor):
                where = slot_name(self._path) if self._path else "a gradient"
                recorder.stop(f"it keeps a {type(thing).__name__} as {where}")
            if id(thing) not in recorder.made:
                self._stop(
                    "it puts something into a parameter's state that is not its own",
                    NeedsRealParameters,
                )
            symbol = recorder.adopt(self._owner, thing)
        if symbol.owner is not self._owner:
            recorder.stop(BETWEEN_PARAMETERS)
        is_leaf = thing is self._given[PARAM_FIELD] or thing is self._tracked_grad
        if symbol.info.requires_grad and not is_leaf:
            recorder.stop(WITH_AUTOGRAD)
        return symbol

    def _checked_grad(self, grad: Any) -> Any:
        if not self._structure.has_grad:
            self._stop("it gives a gradient to a parameter that has none")
        if grad is not self._given[GRAD_FIELD]:
            info, spec = self._symbol(grad).info, self._structure.fields[GRAD_FIELD].spec
            expected = (spec.dtype, spec.device, self._owner.shape, None)
            if (info.dtype, info.device, info.shape, info.dims) != expected:
                self._stop("it sets a gradient of another dtype, device or shape")
        return grad

    def _takes_memory(self, field: int, tensor: Any) -> bool:
        """Whether `tensor.data = x` or `p.grad = x` has given a field other memory than its own."""
        symbol, old = self._symbol(tensor), self._owner.memories[field]
        memory = symbol.memory
        if memory is old:
            return False
        if memory in self._recorder.excerpts:
            self._stop(_OTHER_SHAPE)
        if memory in self._taken or memory.field in range(self._structure.first_state_field):
            self._stop(_SHARES_MEMORY)
        self._taken[memory] = field
        self._note_order(_leaf("field", field), symbol.info)
        old.field = None  # whoever still holds the old memory gets a copy of it
        return True

    def _tree(self, item: Any) -> Tree:
        kind = type(item := real(item))
        if kind in PLAIN:
            self._values.append(item)
            return _leaf("value", len(self._values) - 1)
        if kind in CONTAINERS:
            return self._container(item)
        symbol = self._symbol(item)
        field = symbol.memory.field
        if symbol.memory in self._taken:
            field = self._taken[symbol.memory]
            if field < self._structure.first_state_field or item is not self._given[field]:
                self._stop(_SHARES_MEMORY)
        if field is not None and item is self._given[field]:
            return _leaf("field", field)
        if kind is Number:
            self._numbers.append((symbol.memory.node, item.kind))
            return _leaf("number", len(self._numbers) - 1)
        if field is None:
            self._placed.add(id(item))
            return self._new_tensor(symbol)
        if not symbol.info.lies_like(self._recorder.known[id(self._given[field])].info):
            self._stop(_OTHER_SHAPE)
        return _leaf("alias", field)

    def _container(self, item: Any) -> Tree:
        kind, note, origin = type(item), self._shadow.notes.get(id(item)), None
        if kind is not tuple:
            if any(item is value for value in self._shared):
                self._values.append(item)
                return _leaf("value", len(self._values) - 1)
            is_own = isinstance(note, Owned) and note.owner is self._owner
            if id(item) in self._seen:
                self._stop(f"it puts one {kind.__name__} in two places of the state")
            if not (is_own or self._shadow.is_fresh(item)):
                self._stop(f"a parameter's state shares a {kind.__name__} with others")
            self._seen.add(id(item))
        if note is not None and note.owners and note.born is None:
            self._recorder.stop(KEEPS_LIST, NeedsRealParameters)
        if isinstance(note, Closed):
            added = tuple(map(self._tree, note.added))
            return Container(kind, keys_of(added), added, None, note.path, True)
        if isinstance(note, Owned):
            item, origin = note.view, note.path
        keys, path, children = keys_of(item), self._path, []
        for key, child in zip(keys, item.values() if kind is dict else item):
            self._path = (*path, key) if type(key) in PLAIN else path
            children.append(self._tree(child))
        self._path = path
        if not PLAIN.issuperset(map(type, keys)):
            self._stop("it has unusual keys in a parameter's state")
        return Container(kind, keys, tuple(children), getattr(item, "maxlen", None), origin)

    def _new_tensor(self, symbol: Symbol) -> Leaf:
        recorder, owner, info = self._recorder, self._owner, symbol.info
        if symbol.memory in recorder.excerpts:
            self._stop(_OTHER_SHAPE)
        spec = TensorSpec(info.dtype, info.device, None, info.contiguous or not info.shape)
        is_beside = info.device == self._structure.fields[PARAM_FIELD].spec.device
        if not (is_beside and info.shape == owner.shape and info.dims is None):
            if info.is_single:
                spec = spec._replace(shape=info.shape)
            elif is_beside:
                spec = spec._replace(dims=self._dims_to_keep(symbol), contiguous=True)
            else:
                self._stop("it keeps state on another device than the parameter's")
        slot = spec.slot("", owner.shape)
        if spec.dims is not None and slot.shape(owner.shape) != info.shape:
            self._stop(_ODD_SHAPE)
        new = (owner.graph.narrowed(recorder.node_of(symbol), slot.axes), spec)
        if self._new_tensors.setdefault(symbol.memory, new) != new:
            self._stop(_OTHER_SHAPE)
        self._seen.add(id(symbol.memory))
        leaf = _leaf("new", list(self._new_tensors).index(symbol.memory))
        self._note_order(leaf, info)
        return leaf

    def _note_order(self, leaf: Leaf, info: TensorInfo) -> None:
        if type(info.order) is Derived:
            self._recorder.note_shape_use(info, ShapeUse.SHAPE)
        self._orders.append((leaf, info.order))

    def _dims_to_keep(self, symbol: Symbol) -> Dims:
        recorder, info, memory = self._recorder, symbol.info, symbol.memory
        for other in memory.may_alias or ():
            if other is not memory and (other.field is not None or other in self._new_tensors):
                self._stop(_OTHER_SHAPE)
        shape = ParameterShape(self._owner.shape)
        try:
            dims = info.dims or dims_in_order(info.shape, self._owner.shape, shape)
        except Untraceable:
            self._stop(_ODD_SHAPE)
        recorder.note_shape_use(info, max(shape.use, ShapeUse.DIMENSIONS))
        return dims
