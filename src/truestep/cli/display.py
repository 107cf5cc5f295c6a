"""Output for people and for programs. Text from a file never reaches the terminal unescaped."""

import json
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_QUIET_SECONDS = 1.0
_TICK_SECONDS = 1.0


def text(value: object) -> str:
    """One line, with control and format characters, and any that cannot be encoded, spelled out."""
    line = str(value)
    if not line.isprintable():
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], right: Collection[str] = ()
) -> None:
    """Columns whose titles are in `right` are aligned right. Empty columns are left out."""
    columns = [
        [title, *cells]
        for number, title in enumerate(header)
        if any(cells := [text(row[number]) for row in rows])
    ]
    for column in columns:
        width = max(map(len, column))
        align = str.rjust if column[0] in right else str.ljust
        column[:] = [align(cell, width) for cell in column]
    for line in zip(*columns):
        print("  ".join(line).rstrip())


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def print_error(message: str) -> None:
    print("truestep:", "\n".join(map(text, message.split("\n"))), file=sys.stderr)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Shows on stderr how work is going, once it has lasted a second. A log gets fewer lines.

    The seconds go on counting through a phase that reports no bytes, such as `torch.load`.
    """
    is_terminal, start = sys.stderr.isatty(), time.monotonic()
    due, shown, last = start + _QUIET_SECONDS, False, (0, 0)
    lock, is_over = threading.Lock(), threading.Event()

    def show(done: int, total: int) -> None:
        nonlocal due, shown, last
        with lock:
            last = (done, total) if done < total else (0, 0)
            if (now := time.monotonic()) >= due:
                due, shown = now + (0.2 if is_terminal else 10), True
                share = f" {done / total:4.0%} of {size(total)}" if total else ""
                line = f"{label}{share}, {now - start:.0f} s"
                print(f"{line:<50}\r" if is_terminal else f"{line}\n", end="", file=sys.stderr)

    def tick() -> None:
        while not is_over.wait(_TICK_SECONDS):
            show(*last)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield show
    finally:
        is_over.set()
        ticker.join()
        if shown and is_terminal:
            print(" " * 50, end="\r", file=sys.stderr)
