"""`python -m pipeline.cache`: lists and clears the cache."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from pipeline.cache.entry import DamagedEntryError
from pipeline.cache.store import DEFAULT_FOLDER, Listed, Store
from pipeline.core.errors import InputError, RefusingParser, with_home
from pipeline.report.formats import printable, size

_USUAL_ROOT = Path("outputs")
_KEY_SHOWN = 12


def main(arguments: Sequence[str] | None = None, prog: str = "python -m pipeline.cache") -> int:
    parser = RefusingParser(prog=prog, description="Lists or clears the cached models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, purpose in (
        ("list", _list, "list every entry, the most recently used first"),
        ("clear", _clear, "remove every entry, and nothing else"),
    ):
        one = commands.add_parser(name, help=purpose)
        where = f"an output root ({_USUAL_ROOT}), or the folder that cache_dir names"
        one.add_argument("folder", nargs="?", type=Path, metavar="DIR", help=where)
        one.set_defaults(command=command)
    try:
        options = parser.parse_args(arguments)
        options.command(_store_at(options.folder))
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _store_at(given: Path | None) -> Store:
    folder = with_home(given or _USUAL_ROOT)
    if given is not None and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give an output root, or a cache_dir.")
    inner, own = Store(folder / DEFAULT_FOLDER), Store(folder)
    return inner if inner.folder.is_dir() and not own.listing() else own


def _list(store: Store) -> None:
    entries = store.listing()
    rows = [["key", "stage", "kind", "size", "last used"], *(_row(store, it) for it in entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if entries else ():
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"{_total(entries)} in {store.folder}")


def _row(store: Store, item: Listed) -> list[str]:
    try:
        record = store.entry(item.key).record
        stage, kind = printable(record.stage), printable(record.kind)
    except DamagedEntryError:
        stage, kind = "", "damaged"
    used = datetime.fromtimestamp(item.used_ns / 1e9).isoformat(" ", "minutes")
    return [item.key[:_KEY_SHOWN], stage, kind, size(item.size_bytes), used]


def _clear(store: Store) -> None:
    print(f"Removed {_total(store.clear())} from {store.folder}")


def _total(entries: Sequence[Listed]) -> str:
    count = "1 entry" if len(entries) == 1 else f"{len(entries)} entries"
    return f"{count} ({size(sum(item.size_bytes for item in entries))})"


if __name__ == "__main__":
    sys.exit(main())
