"""A parameter's state in which code that knows nothing of codes still finds the values."""

import weakref
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from truestep.precision import eager
from truestep.precision.keeper import apply, converted
from truestep.precision.keys import codes_key, decoded_keys, dtype_key, encoded, scales_key
from truestep.torch_internals.operators import has_one_user

# By `id`, the entries that have handed out decoded tensors which may still be in use.
_lending: "weakref.WeakValueDictionary[int, EncodedEntries]" = weakref.WeakValueDictionary()


def as_stored(entries: Any) -> Any:
    """A parameter's state for reading, in which iteration gives codes and scales, not values."""
    return dict(dict.items(entries)) if type(entries) is EncodedEntries else entries


class EncodedEntries(dict[Any, Any]):
    """It holds codes and scales, and shows each pair as decoded values under the plain key.

    The decoded tensor may be changed in place. `close` takes such changes in, and an entry that
    was only read keeps its very codes. `dtype` is that of values for which no other is noted.
    """

    __slots__ = ("__weakref__", "dtype", "is_touched", "opened")

    def __init__(self, entries: Mapping[Any, Any], dtype: torch.dtype) -> None:
        super().__init__(as_stored(entries))
        self.dtype, self.is_touched = dtype, False
        self.opened: dict[Any, tuple[Tensor, Tensor, Tensor]] = {}  # values, codes and scales

    def __missing__(self, key: Any) -> Tensor:
        if key not in self:
            raise KeyError(key)
        if key not in self.opened:
            # So that a loop over the whole state does not leave all of it decoded.
            for other in list(_lending.values()):
                if other is not self and other._release():
                    _lending.pop(id(other), None)
            pair = self[codes_key(key)], self[scales_key(key)]
            self.opened[key] = eager.decode(*pair, self.get(dtype_key(key), self.dtype)), *pair
            _lending[id(self)] = self
        self.is_touched = True
        return self.opened[key][0]

    def _release(self) -> bool:
        """Drop the decoded tensors that nobody holds or has changed. True if none is held."""
        is_free = True
        for key in [key for key, (values, *_) in self.opened.items() if type(values) is Tensor]:
            if not has_one_user(self.opened[key][0]):
                is_free = False
                continue
            values, codes, scales = self.opened.pop(key)
            lent, values = weakref.ref(values), values.detach()
            if (held := lent()) is not None:
                self.opened[key], is_free = (held, codes, scales), False
            elif values.device != codes.device or not _is_decoded(values, codes, scales):
                self.opened[key] = values, codes, scales
        return is_free

    def __iter__(self) -> Iterator[Any]:
        return iter(decoded_keys(dict.keys(self)))

    def __reversed__(self) -> Iterator[Any]:
        return reversed(list(self))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return dict.__len__(self) > 0

    def keys(self) -> Any:
        return KeysView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def items(self) -> Any:
        return ItemsView(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.is_touched = True
        lent = self.opened[key][0] if key in self.opened and key not in dict.keys(self) else None
        if value is not lent or value is None:  # as in `state[key] = state[key].to(device)`
            super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        self.is_touched = True

    def __contains__(self, key: object) -> bool:
        has = super().__contains__
        return has(key) or (isinstance(key, str) and has(codes_key(key)))

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self.opened.pop(key, None)
        for each in (key, codes_key(key), scales_key(key)):
            super().pop(each, None)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else super().setdefault(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return super().pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def close(self) -> None:
        """Let the decoded tensors go, and encode those that were changed or assigned."""
        for key, (values, codes, scales) in self.opened.items():
            is_same = values.device == codes.device and _is_decoded(values, codes, scales)
            if key in self and not is_same:
                super().setdefault(key, values)
        self.opened.clear()
        for key in encoded(self).keys() & dict.keys(self):
            value, parts = self[key], (codes_key(key), scales_key(key))
            codes, scales = map(self.get, parts)
            is_values = isinstance(value, Tensor) and value.is_floating_point()
            if not is_values or value.shape != codes.shape:
                apply(self, dict.fromkeys(parts))
            elif _is_decoded(value, codes, scales):
                apply(self, {key: None} | {part: self[part].to(value.device) for part in parts})
            else:
                dtype = torch.int8 if eager.has_negatives(value) else codes.dtype
                apply(self, converted(as_stored(self), key, dtype, value))
        self.is_touched = False

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.close()
        return dict, (), None, None, iter(dict.items(self))


def _is_decoded(values: Tensor, codes: Tensor, scales: Tensor) -> bool:
    """Whether the values are those of the codes."""
    if values.shape != codes.shape or values.is_meta or codes.is_meta:
        return False
    before = eager.decode(codes, scales, values.dtype).to(values.device)
    return bool(((values == before) | (values.isnan() & before.isnan())).all())
