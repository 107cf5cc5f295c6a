"""Comparing what the ranks have, and saying in an error how they differ or which has failed."""

import hashlib
from collections.abc import Mapping, Sequence

_LINES_SHOWN = 20


def digest(*parts: object) -> int:
    """A number that is equal on all ranks for values that print alike."""
    text = repr(parts).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")


def differences(facts: Sequence[Mapping[str, str]]) -> list[str]:
    """A line for each fact that is not the same on all ranks."""
    lines = []
    for key in dict.fromkeys(key for own in facts for key in own):
        ranks: dict[str, list[int]] = {}
        for rank, own in enumerate(facts):
            ranks.setdefault(own.get(key, "absent"), []).append(rank)
        if len(ranks) > 1:
            sides = (f"{value} on {name_ranks(where)}" for value, where in ranks.items())
            lines.append(f"{key}: {'; '.join(sides)}")
    more = len(lines) - _LINES_SHOWN
    return lines[:_LINES_SHOWN] + [f"and {more} more"] * (more > 0)


def disagreement(subject: str, lines: Sequence[str]) -> str:
    """The error that lists these `differences`."""
    listed = "".join(f"\n  {line}" for line in lines)
    return f"The ranks disagree in {subject}:{listed}\nMake these the same on every rank."


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def failed_elsewhere(subject: str, failures: Mapping[int, str | None]) -> str:
    """The error for ranks that did not fail themselves. It quotes the first that did."""
    ranks = [rank for rank, failure in failures.items() if failure]
    return f"{subject[0].upper()}{subject[1:]} failed on {name_ranks(ranks)}. {failures[ranks[0]]}"
