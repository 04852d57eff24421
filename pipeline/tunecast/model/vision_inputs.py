"""A torch model's vision inputs: the pixels of the images that its ids name."""

import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from blake3 import blake3

from tunecast.vision.image_processor import ImageProcessor

PROJECTOR = r"connector|multi_modal_projector|merger|embed_vision"
"""In the names of the modules that lead from a tower into the language model."""
TOWER = r"vision_model|vision_tower|visual"
CACHED_BYTES = 2**30


def attach_processor(model: Any, image_processor: ImageProcessor) -> None:
    model.image_processor = image_processor
    model.pixel_processor = getattr(transformers, image_processor.layout.processor).from_dict(
        dict(image_processor.layout.settings)
    )
    for name, tower in model.base_model.named_children():
        if re.fullmatch(TOWER, name):
            tower.forward = functools.partial(_cached_forward, tower, {})


def _cached_forward(tower: Any, known: dict[bytes, Any], *arguments: Any, **named: Any) -> Any:
    """A tower without LoRA gives the same in every epoch, and on a CPU it is most of a step."""
    tuned = any(each.requires_grad or "lora_" in name for name, each in tower.named_parameters())
    if tuned or not next(tower.parameters()).is_cpu:
        return type(tower).forward(tower, *arguments, **named)
    given = [each for each in (*arguments, *named.values()) if isinstance(each, torch.Tensor)]
    key = blake3(b"".join(each.float().numpy().tobytes() + str(each.shape).encode() for each in given)).digest()
    if key not in known:
        with torch.no_grad():
            found = type(tower).forward(tower, *arguments, **named)
        if len(known) * found[0].nbytes > CACHED_BYTES:
            return found
        known[key] = found
    return type(known[key])(**known[key])


def inputs(model: Any, ids: Sequence[int]) -> dict[str, torch.Tensor]:
    """Of one row."""
    image_processor: ImageProcessor = model.image_processor
    plain = torch.tensor([image_processor.plain(ids)])
    found = {"input_ids": plain, "attention_mask": torch.ones_like(plain)}
    if images := [image_processor.resized(name) for _, name in image_processor.parts(ids) if name]:
        kinds = dict.fromkeys(("token_type_ids", "mm_token_type_ids"), (plain == image_processor.token).long())
        taken = inspect.signature(type(model).forward).parameters
        offered = image_processor.layout.pixels(model.pixel_processor, images) | kinds
        found |= {name: value for name, value in offered.items() if name in taken}
        found["pixel_values"] = found["pixel_values"].to(model.get_input_embeddings().weight.dtype)
    return {name: value.to(model.device) for name, value in found.items()}
