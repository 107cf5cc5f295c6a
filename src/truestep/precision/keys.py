"""The keys under which a parameter's state holds what is not plain values."""

import re
from collections.abc import Container, Iterable
from functools import cache

from truestep.errors import TruestepError

MASTER = "master"  # the float32 weights
REMAINDER = "master_remainder"  # their low 16 bits, beside bfloat16 weights
STREAM = "rounding_stream"  # the counter that the next step's random rounding follows from

VERSION = 1  # of the 8-bit format

_ENCODED = re.compile(r"(.*)_(codes|scales)_v(\d+)", re.DOTALL)


@cache
def slot_of(key: object) -> str:
    return f"state[{key!r}]"


def codes_key(key: str) -> str:
    return f"{key}_codes_v{VERSION}"


def scales_key(key: str) -> str:
    return f"{key}_scales_v{VERSION}"


def dtype_key(key: str) -> str:
    """Where a fused optimizer's state notes the dtype that the step has given an entry."""
    return f"{key}_values_dtype"


def own_key(key: str, taken: Container[object]) -> str:
    """Where one of the three is kept, beside an optimizer's own keys."""
    return f"truestep.{key}" if key in taken else key


def encoded(keys: Iterable[object]) -> dict[str, tuple[str, str]]:
    """The 8-bit entries of a parameter's state, each with the keys of its codes and its scales."""
    found = {}
    for match in filter(None, map(_match, keys)):
        if int(match[3]) != VERSION:
            raise TruestepError(
                f"The state {match[0]!r} is in version {match[3]} of the 8-bit format, and this "
                f"truestep reads version {VERSION}. Upgrade truestep."
            )
        found[match[1]] = codes_key(match[1]), scales_key(match[1])
    return found


def is_bits(key: object) -> bool:
    """Whether a tensor holds codes, scales or a remainder, which are no values and never cast."""
    return _match(key) is not None or key in (REMAINDER, f"truestep.{REMAINDER}")


@cache
def _match(key: object) -> re.Match[str] | None:
    return _ENCODED.fullmatch(key) if isinstance(key, str) else None
