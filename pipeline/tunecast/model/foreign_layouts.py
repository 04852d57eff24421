"""Refuses, by names and shapes alone, a folder whose tensors are not laid out as transformers reads them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tunecast.errors import InputError
from tunecast.model.base import safetensors_index, weight_files

_UNMERGED = re.compile(r"\.(base_layer|lora_[AB]|lora_embedding_[AB]|lora_[ab]|modules_to_save|original_module)(\.|$)")
_DEPTHWISE = re.compile(r"(linear_attn|mamba|mixer)\.conv1d\.weight$|\.conv\.conv\.weight$")
_PATCHES = re.compile(r"patch_(embed|conv).*weight$")


def refuse_folder(folder: Path) -> None:
    """Also refuses a safetensors file that is cut short."""
    here = (file for file in weight_files(folder) if file.suffix == ".safetensors" and file.is_file())
    refuse_tensors(folder, {name: entry["shape"] for file in here for name, entry in safetensors_index(file).items()})


def refuse_tensors(folder: Path, shapes: Mapping[str, Sequence[int]]) -> None:
    if found := next(filter(_UNMERGED.search, shapes), None):
        raise InputError(
            f"{folder} was saved with its LoRA layers unmerged: it holds {found}. Export the adapter's own folder, or "
            "call PEFT's merge_and_unload() and save the model that it returns."
        )
    for name, shape in shapes.items():
        channels_last = (_DEPTHWISE.search(name) and len(shape) == 3 and shape[1] > shape[2] == 1) or (
            _PATCHES.search(name) and len(shape) > 3 and shape[-1] == 3 != shape[1]
        )
        if channels_last or re.search(r"\.switch_(mlp|glu)\.", name):
            raise InputError(
                f"{folder} is in MLX's own layout, as its {name} shows. MLX stacks experts, transposes convolutions "
                "and shifts some norms, so the folder is not the model that its config describes. Export the folder "
                "with adapters.safetensors instead, and set model to the Hugging Face original."
            )
