"""Timings, each beside its peer in one run. Every module's `main` prints Markdown tables."""

from collections.abc import Iterable

ROUNDS = {"large": 11, "many": 61, "mlp": 501}


def table(title: str, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"
