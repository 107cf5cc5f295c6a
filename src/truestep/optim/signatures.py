"""Errors for the usual mistakes in a first rule, raised when the optimizer is built."""

import inspect
from collections.abc import Collection

_USAGE = {
    "rule": (3, "rule(param, grad, state, *, lr)"),
    "initial_state": (1, "initial_state(param)"),
}


def check_signatures(kind: type, hyperparameters: Collection[str]) -> None:
    for name, (count, usage) in _USAGE.items():
        title = f"{kind.__name__}.{name}"
        if not callable(function := getattr(kind, name, None)):
            raise TypeError(f"{title} is missing. Define it as a static method: {usage}.")
        required = [
            each.name
            for each in inspect.signature(function).parameters.values()
            if each.kind <= each.POSITIONAL_OR_KEYWORD and each.default is each.empty
        ]
        if len(required) > count and required[0] == "self":
            raise TypeError(f"{title} cannot take self. Make it a @staticmethod: {usage}.")
        for positional in (each for each in required[count:] if each in hyperparameters):
            raise TypeError(
                f"{title} takes {positional} by position, but hyperparameters must be "
                f"keyword-only. Put `*,` before {positional}."
            )
