"""Telling at every step whether a module still has the same tensors under the same names."""

from collections.abc import Iterable
from itertools import chain, compress, repeat
from operator import is_, methodcaller
from typing import Any

from torch import nn

from truestep.names.edits import HAS_VERSIONS, Edits
from truestep.names.walk import named_modules, slots_in
from truestep.torch_internals.modules import (
    buffers_of,
    children_of,
    parameters_of,
    unsaved_buffers_of,
)

_keys, _values = methodcaller("keys"), methodcaller("values")


class Snapshot:
    """A module's slots, and a check that they still hold, which costs far less than a walk."""

    def __init__(self, module: nn.Module) -> None:
        modules = named_modules(module)
        self.slots = slots_in(modules)
        self._modules = [owner for _, owner in modules]
        self._with_buffers = [owner for owner in self._modules if len(buffers_of(owner))]
        self._unsaved = self._unsaved_names()
        self._registries = registries = _registries(self._modules)
        self._sizes, self._keys, values = _contents(registries)
        self._values = list(values)
        self._watch()

    def is_current(self) -> bool:
        """Whether the very same tensors and modules are registered as they were."""
        if self._with_buffers and self._unsaved_names() != self._unsaved:
            return False
        if self._edits is not None and self._has_only_other_edits(self._edits):
            return True
        # The registries are fetched anew, because containers replace theirs when they renumber.
        registries = _registries(self._modules)
        sizes, keys, values = _contents(registries)
        if sizes != self._sizes or keys != self._keys or not all(map(is_, values, self._values)):
            return False
        if self._edits is not None:
            self._registries = registries
            self._watch()
        return True

    def _watch(self) -> None:
        self._edits: Edits | None = None  # Drop its references before the next one counts them.
        self._attributes = list(map(vars, self._modules))
        dicts = self._attributes + self._registries
        # A scripted module's registries are not dicts.
        can_watch = HAS_VERSIONS and all(map(isinstance, dicts, repeat(dict)))
        self._edits = Edits(dicts, len(self._modules)) if can_watch else None

    def _has_only_other_edits(self, edits: Edits) -> bool:
        """Whether nothing has changed but plain attributes of modules, such as `training`."""
        count = len(self._modules)
        if not (changed := edits.changed()):
            return True
        if changed[-1] >= count:
            return False
        modules = [self._modules[place] for place in changed]
        known = [self._attributes[place] for place in changed]
        known += [self._registries[kind * count + place] for kind in range(3) for place in changed]
        if not all(map(is_, [*map(vars, modules), *_registries(modules)], known)):
            return False
        edits.accept()
        return True

    def _unsaved_names(self) -> list[Any]:
        unsaved = list(map(unsaved_buffers_of, self._with_buffers))
        return [*map(len, unsaved), *chain.from_iterable(unsaved)]


def _registries(modules: list[nn.Module]) -> list[dict[str, Any]]:
    return [*map(parameters_of, modules), *map(buffers_of, modules), *map(children_of, modules)]


def _contents(registries: list[dict[str, Any]]) -> tuple[list[int], list[str], Iterable[Any]]:
    sizes = list(map(len, registries))
    filled = list(compress(registries, sizes))
    keys = list(chain.from_iterable(map(_keys, filled)))
    return sizes, keys, chain.from_iterable(map(_values, filled))
