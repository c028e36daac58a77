"""List, prune or clear the build cache.

Only files that jitkv wrote are deleted, and never in JITKV_PREBUILT_DIRS. It is safe while other
processes use the cache.
"""

import argparse
import time
from collections.abc import Sequence

from ..build import settings, upkeep

_DAY_SECONDS = 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    actions.add_parser("list", help="show each library, its size and its last use")
    prune = actions.add_parser("prune", help="delete what is damaged, failed or long unused")
    prune.add_argument("--days", type=float, default=30, help="unused for this long (default: 30)")
    actions.add_parser("clear", help="delete every library")
    source = actions.add_parser("source", help="print a library's rendered source")
    source.add_argument("name", metavar="NAME", help="from the list, or enough of its start")


def run(args: argparse.Namespace) -> int:
    if args.action == "list":
        _list()
    elif args.action == "source":
        _print_source(args.name)
    elif args.action == "clear":
        _report_deleted(upkeep.clear(settings.cache_dir()))
    elif args.days >= 0:
        _report_deleted(upkeep.prune(settings.cache_dir(), args.days * _DAY_SECONDS))
    else:
        raise ValueError(f"--days must be at least 0, got {args.days}")
    return 0


def _total(entries: Sequence[upkeep.Entry]) -> str:
    megabytes = sum(entry.size_bytes for entry in entries) / 1e6
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {megabytes:.1f} MB"


def _list() -> None:
    for root in settings.searched_dirs():
        entries = upkeep.entries(root)
        print(f"{root}: {_total(entries)}")
        for entry in entries:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
            state = "  damaged" if entry.library in entry.files else "  not built"
            note = "" if entry.is_usable() else state
            print(f"  {used}  {entry.size_bytes // 1000:5} kB  {entry.library.stem}{note}")


def _print_source(name: str) -> None:
    found = {
        entry.library.stem: source
        for root in settings.searched_dirs()
        for entry in upkeep.entries(root)
        if entry.library.stem.startswith(name) and (source := entry.source())
    }
    if len(found) != 1:
        raise ValueError(f"{name!r} matches {len(found)} entries; see `jitkv cache list`")
    print(found.popitem()[1].read_text(encoding="utf-8"), end="")


def _report_deleted(entries: Sequence[upkeep.Entry]) -> None:
    root = settings.cache_dir()
    print(f"Deleted {_total(entries)} from {root}")
    if left := len(list(upkeep.unfinished(root))):
        print(f"Left {left} of builds begun in the last hour, which may still be running")
