"""Where Tunecast keeps things on this machine."""

import os
from pathlib import Path


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tunecast"


def store_address() -> str:
    """A folder or an fsspec address. The default is outside the cache folder, which people delete freely."""
    data_home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return os.environ.get("TUNECAST_STORE") or str(data_home / "tunecast" / "store")


def scratch_folder() -> Path | None:
    named = os.environ.get("TUNECAST_SCRATCH")
    return Path(named).expanduser().resolve() if named else None


def tools_folder() -> Path:
    return Path(os.environ.get("TUNECAST_TOOLS") or cache_home() / "tools").expanduser().resolve()
