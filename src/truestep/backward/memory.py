"""What one optimizer's steps inside backward keep for the next. It only saves time."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from truestep.engine import Engine


class Memory:
    def __init__(self) -> None:
        # For each bucket, by its number in the step: one for its update and one for its norm.
        self.engines: dict[int, tuple[Engine, Engine]] = defaultdict(lambda: (Engine(), Engine()))
        self.alias_checker = Engine()
        self.checker = Engine()
        self.stand_ins: dict[object, Tensor] = {}
        self.passed: set[Any] = set()  # the slow checks that need not be repeated
