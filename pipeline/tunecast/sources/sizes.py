"""How large a model is, without downloading or loading its weights."""

import fnmatch
import math
from dataclasses import dataclass
from pathlib import Path

from tunecast.sources.models import WEIGHT_FILES

SMALL_MODEL = 1e9
"""In parameters."""


@dataclass(frozen=True)
class Size:
    parameters: int
    bytes: int


def size_of(name: str, revision: str | None = None) -> Size | None:
    """Of a folder or a hub id. None when it cannot be told, as without a network."""
    if Path(name).is_dir():
        return _counted({path.name: path.stat().st_size for path in Path(name).iterdir()}, _in_headers(Path(name)))
    import huggingface_hub as hub

    try:
        info = hub.model_info(name, revision=revision, files_metadata=True, timeout=5)
    except Exception:  # noqa: BLE001 (the hub's HTTP client, and so its exceptions, differ between versions)
        return None
    sizes = {each.rfilename: each.size or 0 for each in info.siblings or ()}
    return _counted(sizes, info.safetensors.total if info.safetensors else None)


def _in_headers(folder: Path) -> int | None:
    from safetensors import SafetensorError, safe_open

    try:
        files = [safe_open(path, "numpy") for path in folder.glob("model*.safetensors")]
    except SafetensorError:
        return None
    return sum(math.prod(file.get_slice(name).get_shape()) for file in files for name in file.keys())  # noqa: SIM118


def _counted(sizes: dict[str, int], parameters: int | None) -> Size | None:
    """A mirror may give only the parameters, or only the bytes. The weights are then taken to be in 16 bits."""
    total = next(
        filter(None, (sum(sizes[name] for name in fnmatch.filter(sizes, form[0])) for form in WEIGHT_FILES)), 0
    )
    return Size(parameters or total // 2, total or 2 * (parameters or 0)) if total or parameters else None
