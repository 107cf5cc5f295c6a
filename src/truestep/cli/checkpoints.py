"""The commands for checkpoints: inspect, check, diff, convert and export."""

import argparse
import datetime
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any

from truestep.checkpoint.opening import open_source
from truestep.checkpoint.storage.memory import DTYPES
from truestep.checkpoint.storage.places import Place, place_of
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.checkpoint.storage.source import Source
from truestep.checkpoint.storage.transfers import uploading
from truestep.checkpoint.tools import comparison, conversion, exporting, summary
from truestep.cli import display
from truestep.errors import DamagedCheckpointError, TruestepError

_ANY = "a checkpoint of truestep or of another tool"


def register(commands: Any) -> None:
    def add(run: Callable[[argparse.Namespace], int], *paths: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = commands.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__
        )
        for name in paths:
            what = "where to write" if name == "output" else _ANY
            parser.add_argument(name, help=f"{what}: a path, or a URL such as s3://bucket/key")
        parser.add_argument(
            "--storage-options",
            type=_json_object,
            metavar="JSON",
            help="""for the URLs' file system, such as '{"profile": "lab"}'""",
        )
        parser.add_argument("--json", action="store_true", help="print JSON, for programs")
        if "output" in paths:
            parser.add_argument("--force", action="store_true", help="replace what is there")
        parser.set_defaults(run=run)
        return parser

    add(inspect, "checkpoint").add_argument("--tensors", action="store_true", help="list them all")
    add(check, "checkpoint")
    add(diff, "first", "second")
    add(convert, "checkpoint", "output").add_argument(
        "--to",
        choices=["torch", "truestep"],
        help="by default, truestep's format becomes a torch file, and any other becomes truestep's",
    )
    parser = add(export, "checkpoint", "output")
    parser.add_argument("--averaged", action="store_true", help="the average, not the live weights")
    parser.add_argument(
        "--entry", metavar="KEY", help="which model or average, if there are several"
    )
    parser.add_argument("--index", type=int, help="which decay of an EMA with several")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="by default, as they were saved"
    )


def inspect(arguments: argparse.Namespace) -> int:
    """List what a checkpoint holds."""
    with _opened(arguments) as source:
        entries = summary.summarize(source)
    saved = None if source.created is None else _time(source.created)
    total = sum(entry.bytes for entry in entries)
    if arguments.json:
        records = [asdict(entry) for entry in entries]
        for record in () if arguments.tensors else records:
            del record["tensors"]
        facts = {"path": source.name, "format": source.format, "saved": saved, "bytes": total}
        display.print_json(facts | {"entries": records, "unread": dict(source.unread)})
        return 0
    when = f", saved {saved}" if saved else ""
    print(display.text(f"{source.name}: {source.format}, {display.size(total)}{when}"), end="\n\n")
    rows = [
        (
            entry.key,
            entry.kind,
            entry.type.rpartition(".")[2],
            f"{entry.tensor_count:,}" if entry.tensors else "",
            display.size(entry.bytes) if entry.tensors else "",
            entry.preview,
        )
        for entry in entries
    ]
    display.print_table(
        ["entry", "kind", "class", "tensors", "size", ""], rows, ["tensors", "size"]
    )
    if arguments.tensors:
        print()
        listed = [
            (
                tensor.name,
                tensor.dtype,
                tensor.shape,
                display.size(tensor.bytes),
                tensor.same_as or "",
            )
            for entry in entries
            for tensor in entry.tensors
        ]
        display.print_table(["tensor", "dtype", "shape", "size", "same as"], listed, ["size"])
    _print_notes(source.unread)
    return 0


def check(arguments: argparse.Namespace) -> int:
    """Check a checkpoint's integrity. Exits with 1 if it is damaged."""
    problems: list[str] = []
    unread: Mapping[str, str] = {}
    is_complete, place = False, _place(arguments, "checkpoint")
    try:
        with _opened(arguments) as source, display.progress("Checking") as progress:
            summary.check(source, progress)
            is_complete, unread = isinstance(source, Checkpoint), source.unread
    except DamagedCheckpointError as error:
        problems = str(error).split("\n")
    if arguments.json:
        facts = {"path": str(place), "ok": not problems, "problems": problems}
        display.print_json(facts | {"every_byte_checked": is_complete, "unread": dict(unread)})
    elif not problems:
        verdict = (
            "is whole: every byte matches its checksum"
            if is_complete
            else f"can be read, but its format ({source.format}) has no checksum for every byte"
        )
        print(display.text(f"{place} {verdict}."))
        _print_notes(unread)
    for line in () if arguments.json else problems:
        print(display.text(line))
    return 1 if problems else 0


def diff(arguments: argparse.Namespace) -> int:
    """Compare two checkpoints by name. Exits with 1 if they differ."""
    with (
        _opened(arguments, "first") as first,
        _opened(arguments, "second") as second,
        display.progress("Comparing") as progress,
    ):
        found = comparison.differences(first, second, progress)
    unread = {f"{s.name}: {name}": why for s in (first, second) for name, why in s.unread.items()}
    if arguments.json:
        listed = [asdict(item) for item in found]
        display.print_json({"same": not found, "differences": listed, "unread": unread})
        return 1 if found else 0
    if found:
        rows = [
            (item.name, item.first or "absent", item.second or "absent", item.detail)
            if item.first != item.second
            else (item.name, "", "", item.detail or "they differ")
            for item in found
        ]
        display.print_table(["name", "first", "second", ""], rows)
        print(f"\n{len(found):,} difference{'s' * (len(found) > 1)}.")
    else:
        print("The checkpoints hold the same values, bit for bit.")
    _print_notes(unread)
    return 1 if found else 0


def convert(arguments: argparse.Namespace) -> int:
    """Convert a checkpoint to or from a plain torch file."""
    output = _place(arguments, "output")
    if not (output.is_folder() and not output.children()):
        _check_free(output, arguments.force)
    with _opened(arguments) as source, display.progress("Converting") as progress:
        to = arguments.to or ("torch" if isinstance(source, Checkpoint) else "truestep")
        notes = []
        if to == "truestep":
            conversion.to_truestep(source, output, progress)
        else:
            with uploading(output, progress) as path:
                notes = conversion.to_torch(source, path, progress)
    if arguments.json:
        facts = {"path": str(output), "format": to, "from": source.format}
        display.print_json(facts | {"unread": dict(source.unread), "notes": notes})
    else:
        print(display.text(f"Wrote {output} in {to}'s format."))
        _print_notes(source.unread, notes)
    return 0


def export(arguments: argparse.Namespace) -> int:
    """Write the live or the averaged weights to a folder, for from_pretrained."""
    output = _place(arguments, "output")
    for name in exporting.READ_BY_LOADERS:
        _check_free(output / name, arguments.force)
    choice = arguments.entry, arguments.averaged, arguments.index, DTYPES.get(arguments.dtype)
    with _opened(arguments) as source, display.progress("Exporting") as progress:
        result = exporting.prepare(source, *choice)
        for name in result.files:
            _check_free(output / name, arguments.force)
        with uploading(output, progress) as path:
            result.write(path, progress)
    notes = result.notes + [
        f"{output / name} is no part of this export, but from_pretrained may read it."
        for name in exporting.READ_BY_LOADERS
        if name not in result.files and (output / name).exists()
    ]
    if arguments.json:
        display.print_json({"path": str(output), "files": result.files, "notes": notes})
    else:
        print(display.text(f"Wrote {' and '.join(result.files)} to {output}."))
        _print_notes({}, notes)
    return 0


def _print_notes(unread: Mapping[str, str], notes: Sequence[str] = ()) -> None:
    for line in [*(f"Not read: {name}: {reason}" for name, reason in unread.items()), *notes]:
        print(display.text(line))


def _place(arguments: argparse.Namespace, name: str) -> Place:
    return place_of(getattr(arguments, name), arguments.storage_options)


@contextmanager
def _opened(arguments: argparse.Namespace, name: str = "checkpoint") -> Iterator[Source]:
    with ExitStack() as stack:
        with display.progress("Reading") as progress:
            source = stack.enter_context(open_source(_place(arguments, name), None, progress))
        yield source


def _json_object(text: str) -> dict[str, Any]:
    """The text may hold a secret, so the error does not repeat it."""
    with suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"anon": true}'""")


def _check_free(path: Place, force: bool) -> None:
    if path.exists() and not force:
        raise TruestepError(f"{path} exists. Pass --force to replace it.")


def _time(nanoseconds: int) -> str:
    moment = datetime.datetime.fromtimestamp(nanoseconds // 10**9, datetime.timezone.utc)
    return moment.isoformat()
