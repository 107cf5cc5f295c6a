"""Out of a program: each back end turns a `Batch` into a `Launch`.

One that generates kernels is a module with `prepare(batch)`, which compiles or raises
`Unavailable`. It is imported on first use, so that LLVM and Triton load only when they are needed.
"foreach" and "loop" are plain torch and always available: both are `foreach.Sliced`.
"""

import importlib

from truestep.backends.batch import Batch, Combine, Launch, Operands, Unavailable, Walk

__all__ = [
    "BACKENDS",
    "GENERATED",
    "KERNELS",
    "Batch",
    "Combine",
    "Launch",
    "Operands",
    "Unavailable",
    "Walk",
    "prepare",
]

# The back end that generates kernels for each type of device.
KERNELS = {"cpu": "cpu", "cuda": "triton"}
GENERATED = tuple(KERNELS.values())
BACKENDS = (*GENERATED, "foreach", "loop")


def prepare(name: str, batch: Batch) -> Launch:
    try:
        backend = importlib.import_module(f"{__name__}.{name}")
    except (ImportError, OSError) as error:
        raise Unavailable(f"the {name} back end cannot be loaded: {error}") from error
    launch: Launch = backend.prepare(batch)
    return launch
