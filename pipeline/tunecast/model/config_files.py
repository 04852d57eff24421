"""The pinned form of `config.json` and `generation_config.json`, which transformers 4.44 and 5 read alike."""

import copy
import json
from pathlib import Path
from typing import Any

from tunecast.model.base import text_config
from tunecast.model.families import family, token_tables
from tunecast.sources.models import read_settings

_LEFT_OUT = ("quantization_config", "quantization", "_name_or_path", "transformers_version", "_pre_quantization_dtype")


def pinned(folder: Path, vocab_size: int, dtype: str, tied: bool | None = None) -> dict[str, Any]:
    config = {key: value for key, value in read_settings(folder / "config.json").items() if key not in _LEFT_OUT}
    config = copy.deepcopy(config)
    text = text_config(config)
    text |= dict.fromkeys(["vocab_size", *token_tables(text).values()], vocab_size)
    _spell_out_rope(text)
    for ours, older in family(text.get("model_type")).spelled_also.items():
        if ours in text:
            text.setdefault(older, text[ours])
    if "_sliding_window_pattern" in text:
        text["sliding_window_pattern"] = text["_sliding_window_pattern"]
    if text.get("head_dim", 0) is None:
        del text["head_dim"]
    for section in (config, text):
        section["torch_dtype"] = section["dtype"] = dtype
        if tied is not None:
            section["tie_word_embeddings"] = tied
    return config


def _spell_out_rope(text: dict[str, Any]) -> None:
    """transformers 5 keeps RoPE under `rope_parameters` alone, and older readers then take their defaults."""
    rope = text.pop("rope_parameters", None)
    if not rope:
        return
    if "full_attention" in rope or "sliding_attention" in rope:
        text["rope_parameters"] = rope
        if not family(text.get("model_type")).flat_rope:
            return
        if "sliding_attention" in rope:
            text["rope_local_base_freq"] = rope["sliding_attention"].get("rope_theta")
        rope = rope.get("full_attention", {})
    scaling = dict(rope)
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in scaling:
            text[key] = scaling.pop(key)
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind == "default" and scaling.keys() - {"rope_type", "type"}:
        text.setdefault("rope_parameters", rope)
        return
    if kind == "longrope":
        text.setdefault("original_max_position_embeddings", scaling.get("original_max_position_embeddings"))
        scaling = {"type": kind, "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}
    text["rope_scaling"] = None if kind == "default" else scaling


def declared_stops(folder: Path) -> list[int]:
    """The ids at which the base model says it stops."""
    configs = read_settings(folder / "generation_config.json"), read_settings(folder / "config.json")
    found = [config.get("eos_token_id") for config in (*configs, text_config(configs[1]))]
    ids = [token for each in found for token in (each if isinstance(each, list) else [each]) if token is not None]
    return list(dict.fromkeys(ids))


def write(out: Path, config: dict[str, Any], source: Path, end_of_turn: int | None) -> None:
    generation = read_settings(source / "generation_config.json")
    generation = {key: value for key, value in generation.items() if key not in (*_LEFT_OUT, "_from_model_config")}
    stops = [token for token in dict.fromkeys([end_of_turn, *declared_stops(source)]) if token is not None]
    for name, settings in (
        ("config.json", config),
        ("generation_config.json", generation | {"eos_token_id": stops}),
    ):
        (out / name).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")
