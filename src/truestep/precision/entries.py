"""A parameter's state in which code that knows nothing of codes still finds the values."""

from collections.abc import Mapping
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from truestep.precision import eager
from truestep.precision.keeper import apply, converted
from truestep.precision.keys import codes_key, dtype_key, encoded, scales_key


class EncodedEntries(dict[Any, Any]):
    """It holds codes and scales, and decodes an entry that is asked for by its plain key.

    The decoded tensor may be changed in place. `close` takes such changes in, and an entry that
    was only read keeps its very codes. `dtype` is that of values for which no other is noted.
    """

    __slots__ = ("dtype", "is_touched", "opened")

    def __init__(self, entries: Mapping[Any, Any], dtype: torch.dtype) -> None:
        super().__init__(entries)
        self.dtype, self.is_touched = dtype, False
        self.opened: dict[Any, tuple[Tensor, Tensor, Tensor]] = {}  # values, codes and scales

    def __missing__(self, key: Any) -> Tensor:
        if key not in self:
            raise KeyError(key)
        if key not in self.opened:
            pair = self[codes_key(key)], self[scales_key(key)]
            self.opened[key] = eager.decode(*pair, self.get(dtype_key(key), self.dtype)), *pair
        self.is_touched = True
        return self.opened[key][0]

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self.is_touched = True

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
            before = eager.decode(codes, scales, values.dtype)
            is_same = ((values == before) | (values.isnan() & before.isnan())).all()
            if key in self and not is_same:
                super().setdefault(key, values)
        self.opened.clear()
        for key in encoded(self).keys() & self.keys():
            codes, value = self[codes_key(key)], self[key]
            if (
                isinstance(value, Tensor)
                and value.is_floating_point()
                and value.shape == codes.shape
            ):
                dtype = torch.int8 if eager.has_negatives(value) else codes.dtype
                apply(self, converted(dict(self), key, dtype, value))
            else:
                apply(self, dict.fromkeys((codes_key(key), scales_key(key))))
        self.is_touched = False

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.close()
        return dict, (), None, None, iter(self.items())
