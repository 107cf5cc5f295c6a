"""The `truestep` command.

Each module in `_COMMANDS` has `register(commands)`, which adds its parsers and sets `run` on each:
a function from the parsed arguments to the exit status.
"""

import argparse
import os
import sys
from collections.abc import Sequence

import truestep
from truestep.cli import bench, checkpoints, display, verify
from truestep.errors import TruestepError

_COMMANDS = [verify, bench, checkpoints]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for yes, 1 for no (damaged, different), and 2 if there can be no answer."""
    parser = argparse.ArgumentParser(prog="truestep", description=truestep.__doc__)
    parser.add_argument("--version", action="version", version=f"truestep {truestep.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        module.register(commands)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would try to flush once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TruestepError, OSError) as error:
        if getattr(arguments, "json", False):
            display.print_json({"error": str(error)})
        display.print_error(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    return status
