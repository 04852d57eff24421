"""The memory that this process may use. psutil tells of the whole machine, even inside a container with a cap."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
_FORMS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
"""For control groups of version 2 and of version 1: the file with the cap, and the count of what cannot be evicted."""


def _caps() -> Iterator[tuple[int, int]]:
    """Each cap over this process, with what is held under it."""
    listed = ROOT / "proc/self/cgroup"
    for line in listed.read_text().splitlines() if listed.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _FORMS:
            continue
        (limit, held), own = _FORMS[controller], Path(group.lstrip("/"))
        for folder in (ROOT / "sys/fs/cgroup" / controller / each for each in (own, *own.parents)):
            if (folder / limit).exists() and (cap := (folder / limit).read_text().strip()).isdigit():
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int(cap), int(counts[held])


def total() -> int:
    import psutil

    return int(min([psutil.virtual_memory().total, *(cap for cap, _ in _caps())]))


def available() -> int:
    import psutil

    return int(min([psutil.virtual_memory().available, *(cap - held for cap, held in _caps())]))
