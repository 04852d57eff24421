"""Reads a checkpoint one tensor at a time, so that memory follows the largest tensor.

The `safetensors` package maps a whole file, and the pages that were read then count as the process's memory.
"""

import json
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tunecast.errors import InputError
from tunecast.model import nf4
from tunecast.model.base import canonical, safetensors_index
from tunecast.sources.models import read_settings

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64,
    "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(w[123]|gate_proj|up_proj|down_proj)\.weight")
EXPERT_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_PART_OF_4BIT = re.compile(r"\.(absmax|quant_map|nested_absmax|nested_quant_map|quant_state\.bitsandbytes__\w+)$")


class Checkpoint:
    """Tensors that are stored in bitsandbytes' 4-bit form read as the values that they stand for."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._stored: dict[str, dict[str, Any]] = {}
        for file in files:
            self._stored |= _index(file)
        self.names = sorted(name for name in self._stored if not _PART_OF_4BIT.search(name))
        self.by_canonical = {canonical(name): name for name in self.names}

    @classmethod
    def of_model(cls, folder: Path) -> "Checkpoint":
        for stem, ending in (("model", "safetensors"), ("pytorch_model", "bin")):
            listed = read_settings(folder / f"{stem}.{ending}.index.json").get("weight_map", {}).values()
            if files := sorted({folder / name for name in listed} or folder.glob(f"{stem}*.{ending}")):
                return cls(files)
        raise InputError(f"{folder} holds no weights.")

    def _packing(self, name: str) -> dict[str, torch.Tensor]:
        if f"{name}.absmax" not in self._stored:
            return {}
        return {key[len(name) + 1 :]: self._raw(key) for key in self._stored if key.startswith(name + ".")}

    def shape(self, name: str) -> tuple[int, ...]:
        for key, state in self._packing(name).items():
            if key.startswith("quant_state"):
                return tuple(json.loads(bytes(state.tolist()))["shape"])
        return tuple(self._stored[name]["shape"])

    def read(self, name: str) -> torch.Tensor:
        if packing := self._packing(name):
            from bitsandbytes.functional import QuantState

            return nf4.expand(self._raw(name), QuantState.from_dict(packing, torch.device("cpu")))
        return self._raw(name)

    def parameter(self, name: str) -> torch.Tensor:
        """By canonical name. transformers 5 holds a layer's experts in one tensor, and checkpoints one by one."""
        if name in self.by_canonical:
            return self.read(self.by_canonical[name])
        layer, _, part = name.rpartition(".")
        experts: dict[int, dict[str, str]] = {}
        for key, stored in self.by_canonical.items():
            if (found := EXPERT.fullmatch(key)) and found[1] == layer:
                experts.setdefault(int(found[2]), {})[EXPERT_PARTS.get(found[3], found[3])] = stored
        if not experts:
            raise InputError(f"The model's config declares {name}, but its weights have no such tensor.")
        parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        return torch.stack([torch.cat([self.read(experts[at][each]) for each in parts]) for at in sorted(experts)])

    def _raw(self, name: str) -> torch.Tensor:
        entry = self._stored[name]
        if "tensor" in entry:
            return entry["tensor"].clone()
        if entry["dtype"] not in DTYPES:
            raise InputError(f"{name} is stored as {entry['dtype']}. Use the model's 16-bit release.")
        tensor = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]])
        with entry["file"].open("rb") as file:
            file.seek(entry["start"])
            file.readinto(raw_bytes(tensor))
        return tensor


def _index(file: Path) -> dict[str, dict[str, Any]]:
    try:
        if file.suffix == ".safetensors":
            return {name: {**entry, "file": file} for name, entry in safetensors_index(file).items()}
        tensors = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{file} holds pickled code besides tensors, which Tunecast never runs.") from error
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{file} cannot be read: {error}. Copy or download it again.") from error
    return {name: {"tensor": tensor, "shape": tensor.shape} for name, tensor in tensors.items()}


def raw_bytes(tensor: torch.Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy()


def with_rows(table: torch.Tensor, rows: int) -> torch.Tensor:
    """An embedding or head with `rows` rows. New ones start at the mean, where they change no prediction much."""
    if len(table) >= rows:
        return table[:rows]
    mean = torch.stack([part.float().sum(0) for part in table.split(4096)]).sum(0) / len(table)
    return torch.cat([table, mean.to(table.dtype).expand(rows - len(table), *table.shape[1:])])
