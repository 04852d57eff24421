"""Where Tunecast keeps things on this machine."""

import os
from pathlib import Path


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tunecast"


def _named(variable: str) -> Path | None:
    return Path(named).expanduser().resolve() if (named := os.environ.get(variable)) else None


def drive() -> Path | None:
    """A folder that outlives the machine, is small, and counts deleted files against its quota."""
    return _named("TUNECAST_DRIVE")


def store_address() -> str:
    """A folder or an fsspec address. The default is outside the cache folder, which people delete freely."""
    data_home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return os.environ.get("TUNECAST_STORE") or str((drive() or data_home / "tunecast") / "store")


def scratch_folder() -> Path | None:
    return _named("TUNECAST_SCRATCH") or (cache_home().resolve() / "scratch" if drive() else None)


def tools_folder() -> Path:
    return _named("TUNECAST_TOOLS") or (cache_home() / "tools").resolve()
