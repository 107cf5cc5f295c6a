"""The options that say how weights and state are stored."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from truestep.program import HALF_DTYPES, compute_dtype

OPTIONS = ("state_dtype", "master_weights", "stochastic_rounding", "rounding_seed")
STATE_DTYPES = {"int8": torch.int8, "bfloat16": torch.bfloat16, "float32": torch.float32}

SMALLEST = 4096  # elements of a parameter whose state is worth 8-bit codes


class Precision(NamedTuple):
    state_dtype: torch.dtype | None = None
    masters: bool = False
    splits: bool = False  # the masters, where the weights are bfloat16
    rounds: bool = False
    seed: int = 0

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Precision":
        """Those of a parameter group. A bad one is a `ValueError`."""
        try:
            return _checked(*map(options.get, OPTIONS))
        except TypeError:  # for a value that cannot be hashed
            return _checked.__wrapped__(*map(options.get, OPTIONS))

    @property
    def is_plain(self) -> bool:
        return not (self.state_dtype or self.masters or self.rounds)

    @property
    def is_narrow(self) -> bool:
        return self.state_dtype in (torch.int8, torch.bfloat16)

    def plain_dtype(self, weights: torch.dtype) -> torch.dtype:
        """That of a rule's state beside such weights, where it is not made narrower."""
        is_widened = weights in HALF_DTYPES and (self.masters or self.state_dtype)
        return compute_dtype(weights) if is_widened else weights


@cache
def _checked(state_dtype: Any, masters: Any, rounds: Any, seed: Any) -> Precision:
    name = dtype_name(state_dtype)
    if state_dtype is not None and name not in STATE_DTYPES:
        choices = ", ".join(map(repr, STATE_DTYPES))
        raise ValueError(
            f"Invalid state_dtype: {state_dtype!r}. The choices are {choices} and None, or the "
            "torch dtypes of those names."
        )
    if isinstance(masters, str) and masters != "split":
        raise ValueError(
            f"Invalid master_weights: {masters!r}. The choices are False, True and 'split'."
        )
    if isinstance(rounds, str):  # "false" would turn it on
        raise ValueError(f"Invalid stochastic_rounding: {rounds!r}. Pass True or False, not text.")
    if masters and rounds:
        raise ValueError("stochastic_rounding excludes master_weights; turn one of them off.")
    splits = isinstance(masters, str)
    return Precision(STATE_DTYPES.get(name), bool(masters), splits, bool(rounds), seed or 0)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
