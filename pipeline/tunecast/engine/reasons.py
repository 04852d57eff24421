"""Says why a stage has to run, by comparing its inputs with those of the most similar earlier artifact."""

import re
from collections.abc import Sequence
from typing import Any

from tunecast.store.artifacts import Artifact


def changed(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]


def nearest(inputs: dict[str, Any], earlier: Sequence[Artifact]) -> Artifact | None:
    alike = [each for each in earlier if each.manifest.inputs.get("quant") == inputs.get("quant")]
    return min(reversed(alike), key=lambda each: len(changed(each.manifest.inputs, inputs)), default=None)


def reason(inputs: dict[str, Any], earlier: Artifact | None) -> str:
    if earlier is None:
        return "first run"
    before = earlier.manifest.inputs
    if before.get("stage revision") != inputs.get("stage revision"):
        return "this version of Tunecast makes it in another way"
    return "; ".join(
        dict.fromkeys(_change(name, before.get(name), inputs.get(name)) for name in changed(before, inputs))
    )


def _change(name: str, before: Any, now: Any) -> str:
    name = re.sub(r"^(library|settings|standard|eval_set|about|serving|columns)\.", "", name)
    if listed := re.match(r"(\w+)\.\d+\.", name):
        return f"{listed[1]} files changed".removeprefix("entries ")
    shown = ["unset" if value is None else str(value) for value in (before, now)]
    if any(text.startswith("#") or len(text) > 48 for text in shown):
        return f"{name} changed"
    return f"{name} {shown[0]} → {shown[1]}"
