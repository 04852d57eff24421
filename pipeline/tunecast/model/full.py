"""Full tuning: makes every weight trainable, and saves the result under the names that its base's files have."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import core_model_loading

from tunecast.errors import InputError
from tunecast.model import config_files, loading, lora
from tunecast.model.base import Base
from tunecast.model.families import family
from tunecast.model.shards import write_model
from tunecast.model.weights import Checkpoint


def unfreeze(model: Any, base: Base, vision: str | None) -> Any:
    """Refuses a model that could not be saved afterwards."""
    frozen = "|".join(lora.frozen_towers(model, vision)) or "(?!)"
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.is_floating_point() and not re.fullmatch(frozen, name))
    _by_stored_name(model, Checkpoint.of_model(base.weights.path), loading.stored_shapes(model))
    return model


def _by_stored_name(model: Any, stored: Checkpoint, state: dict[str, Any]) -> dict[str, Any]:
    layout = loading.layout_of(model)
    ours, theirs = ({layout.name_of(name): name for name in names} for names in (state, stored.names))
    tied = {f"{layout.head}.weight", f"{layout.embedding}.weight"} if layout.tied else set()
    if lost := sorted(ours.keys() - theirs.keys() - tied):
        raise InputError(f"This model cannot be saved after full tuning, as its files have no {lost[0]}. Use LoRA.")
    return {name: state[ours[own]] for own, name in theirs.items() if own in ours}


def save(model: Any, base: Base, vocab_size: int, out: Path) -> None:
    """In 16 bits. What the model was built without, such as a tower, stays as the base has it."""
    stored, folder = Checkpoint.of_model(base.weights.path), base.weights.path
    state = {name: value.detach().cpu() for name, value in model.state_dict().items()}
    tuned = _by_stored_name(model, stored, dict(core_model_loading.revert_weight_conversion(model, state)))
    wide = family(model.config.model_type).overflows_fp16 or any(
        each.abs().max() > 6e4 for each in tuned.values() if each.numel()
    )
    dtype = torch.bfloat16 if wide else torch.float16
    out.mkdir()
    shapes = {name: (tuned[name].shape if name in tuned else stored.shape(name), dtype) for name in stored.names}
    write_model(
        out, shapes, lambda name: [(tuned[name] if name in tuned else stored.read(name)).to(dtype).contiguous()]
    )
    config = config_files.pinned(folder, vocab_size, str(dtype).removeprefix("torch."))
    (out / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    for file in folder.glob("*.py") if "auto_map" in config else ():
        shutil.copyfile(file, out / file.name)
