"""Timings, each beside its peer in one run. Every module's `main` prints Markdown tables."""

import statistics
from collections.abc import Callable, Iterable, Mapping

from truestep.cli.measure import interleave

ROUNDS = {"large": 11, "many": 61, "mlp": 501}
RUNS = 5


def median_of_runs(
    contenders: Mapping[str, Callable[[], object]],
    peer: str,
    rounds: int,
    before: Callable[[str], object] | None = None,
) -> tuple[float, dict[str, float]]:
    """The peer's seconds, and each contender's time over that, as medians of interleaved runs."""
    runs = [interleave(contenders, rounds, 0 if run else 2, before) for run in range(RUNS)]
    ratios = {key: statistics.median(t[key] / t[peer] for t in runs) for key in contenders}
    return statistics.median(t[peer] for t in runs), ratios


def table(title: str, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"
