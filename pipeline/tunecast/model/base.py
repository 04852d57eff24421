"""What is known of a base model without loading it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from tunecast.sources.models import read_settings
from tunecast.store.content import Content, unkeyed

_WRAPPERS = ("base_model.", "model.", "language_model.", "transformer.")


@dataclass(frozen=True)
class Base:
    """The base weights in the form that a model sees them."""

    weights: Content
    form: Literal["nf4", "16bit"]
    double_quant: bool = False
    trust_remote_code: bool = unkeyed(default=False)


class Layout(BaseModel):
    """The architecture's parts, by canonical name, so that merging needs no model class."""

    rounded: list[str]
    """The layers that bitsandbytes would hold in 4 bits."""
    transposed: list[str]
    """Those that store their weight as (in, out), as GPT-2's do."""
    embedding: str
    head: str
    tied: bool


def canonical(name: str) -> str:
    """One name for a tensor, though checkpoints, model classes and PEFT each wrap it in their own prefixes."""
    while wrapper := next((prefix for prefix in _WRAPPERS if name.startswith(prefix)), None):
        name = name.removeprefix(wrapper)
    return name.replace(".block_sparse_moe.", ".mlp.")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def stored_in_4bit(folder: Path) -> bool:
    return bool((read_settings(folder / "config.json").get("quantization_config") or {}).get("load_in_4bit"))


def safetensors_index(path: Path) -> dict[str, dict[str, Any]]:
    """Each tensor's dtype and shape, and its `start` in the file."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length < min(1e8, path.stat().st_size):
            raise ValueError("it is not a safetensors file")
        index = json.loads(file.read(length))
    index.pop("__metadata__", None)
    if any(8 + length + entry["data_offsets"][1] > path.stat().st_size for entry in index.values()):
        raise ValueError("it is cut short")
    return {name: {**entry, "start": 8 + length + entry["data_offsets"][0]} for name, entry in index.items()}
