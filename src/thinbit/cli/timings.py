"""`thinbit cache`."""

from dataclasses import asdict

from thinbit.cli.output import Output
from thinbit.measure import cache
from thinbit.report.tables import cache_entries


def show() -> Output:
    entries, folder = cache.entries(), cache.folder()
    data = [asdict(entry) | {"winner": (best := cache.winner(entry.timings)) and asdict(best)} for entry in entries]
    total = f"{len(entries)} shapes in {folder}." if entries else f"No timings in {folder}. Run `thinbit tune`."
    return Output([*cache_entries(entries), total], {"folder": str(folder), "entries": data})


def clear() -> Output:
    count, folder = cache.clear(), cache.folder()
    return Output(
        [f"Deleted the timings of {count} shapes, and any calibrations, from {folder}."],
        {"folder": str(folder), "deleted": count},
    )
