"""Where another tool's config keeps its rows, and which columns it reads."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunecast.config.load import HUB_ID
from tunecast.config.sections import as_words
from tunecast.data.columns import plain
from tunecast.data.shapes import CHAT_COLUMNS
from tunecast.sources.models import read_settings

_BY_SHAPE = (
    "The rows are read by their shape, and laid out by the model's chat template. `tunecast preview` shows them."
)
_AXOLOTL = {"field_instruction": "prompt", "field_prompt": "prompt", "field_input": "input"}
_AXOLOTL |= {"field_output": "response", "field_completion": "response", "field_messages": "messages", "field": "text"}
_AXOLOTL |= {f"field_{name}": name for name in ("chosen", "rejected", "label", "system")}
_FACTORY = {"query": "input", "kto_tag": "label", "images": "image"}
_READ_ANYWAY = {"input": {"input", "context"}, "messages": set(CHAT_COLUMNS), "system": {"system", "system prompt"}}
_READ_ANYWAY |= {"image": {"image", "images"}, "label": {"label", "kto tag"}}


@dataclass
class Places:
    """Their paths are relative to the folder that the tool is run in, which is most often above the config."""

    config: Path
    target: Path
    left_out: dict[str, str]
    notes: list[str] = field(default_factory=list)

    def find(self, name: str) -> Path | None:
        folders = (Path.cwd(), *self.config.absolute().parents)
        return next((path for each in folders if (path := each / Path(name).expanduser()).exists()), None)

    def ours(self, name: str, may_be_remote: bool = True) -> str:
        found = self.find(name)
        if not found and may_be_remote and ("://" in name or HUB_ID.fullmatch(name)):
            return name
        path = os.path.relpath(found or Path(name).expanduser(), self.target.parent)
        return f"./{path}" if HUB_ID.fullmatch(path) and not path.startswith(".") else path


@dataclass
class Rows:
    sources: list[Any] = field(default_factory=list)
    columns: list[dict[str, str]] = field(default_factory=list)
    """For each source, our names for the columns that it sets."""

    def add(self, path: str, columns: dict[str, str], **parts: Any) -> None:
        given = {name: value for name, value in parts.items() if value}
        self.sources.append({"path": path, **given} if given else path)
        self.columns.append(columns)

    def mapping(self, method: str, places: Places) -> dict[str, str]:
        """One mapping holds for all of a job's sources."""
        mappings = [_mapping(each, method, places) for each in self.columns]
        if any(each != mappings[0] for each in mappings):
            places.left_out["the datasets' columns"] = f"They differ, and one mapping holds for all. {_BY_SHAPE}"
            return {}
        return mappings[0] if mappings else {}


def _mapping(columns: dict[str, str], method: str, places: Places) -> dict[str, str]:
    if "text" in columns or method == "text":
        return {"text": f"{{{columns.get('text') or columns.get('prompt') or 'text'}}}"}
    found: dict[str, str] = {
        name: f"{{{columns[name]}}}" for name in ("prompt", "response", "chosen", "rejected") if name in columns
    }
    if method == "sft" and found:
        found = {"prompt": "{instruction}", "response": "{output}"} | found
    if "prompt" in found and "input" in columns:
        found["prompt"] += f"\n{{{columns.pop('input')}}}"
    for name, column in columns.items():
        if name in found or plain(column) in _READ_ANYWAY.get(name, {name}):
            if name in ("system", "tools", "history") and method == "sft" and found:
                places.left_out[f"the column {column}"] = "A mapped table has only a prompt and an answer."
        elif (name, method) == ("label", "kto") or (name, method) == ("image", "sft") and found:
            found[name] = f"{{{column}}}"
        elif name == "messages" and method in ("dpo", "orpo"):
            found["prompt"] = f"{{{column}}}"
        else:
            places.left_out[f"the column {column}"] = f"It cannot be mapped. Rename it to {name}."
    return found


def of_axolotl(listed: Any, key: str, places: Places) -> Rows:
    rows = Rows()
    for given in listed if isinstance(listed, list) else [listed]:
        entry = {
            name: value for name, value in (given if isinstance(given, dict) else {"path": given}).items() if value
        }
        kind = entry.pop("type", "completion" if key == "pretraining_dataset" else None)
        entry |= kind if isinstance(kind, dict) else {}
        columns = {ours: str(entry.pop(theirs)) for theirs, ours in _AXOLOTL.items() if theirs in entry}
        if kind in ("completion", "pretrain"):
            columns = {"text": columns.get("text") or entry.pop("text_column", "text")}
        elif isinstance(kind, str) and not kind.startswith("chat_template"):
            places.left_out[f"{key}.type"] = _BY_SHAPE
        path, own = str(entry.pop("path", "")), entry.pop("data_files", [])
        own = [str(each) for each in (own if isinstance(own, list) else [own])]
        entry.pop("ds_type", None)
        # With files of its own, the path may name only their format.
        if local := [
            places.find(f"{path}/{each}") or places.find(each) for each in own if "/" not in path or places.find(path)
        ]:
            for name, file in zip(own, local, strict=True):
                rows.add(places.ours(str(file or name), False), dict(columns))
        else:
            entry |= {"data_files": own} if own else {}
            parts = {"config": entry.pop("name", None), "split": entry.pop("split", None)}
            rows.add(places.ours(path), columns, **({} if places.find(path) else parts))
        places.left_out |= {f"{key}.{name}": _BY_SHAPE for name in entry}
    return rows


def of_llama_factory(names: Any, folder: str, places: Places) -> Rows:
    """Its configs name entries of a `dataset_info.json`."""
    rows, info = Rows(), places.find(f"{folder}/dataset_info.json")
    entries = read_settings(info) if info else {}
    for name in map(str, as_words(names)):
        if not (info and isinstance(entry := entries.get(name), dict)):
            rows.add(places.ours(f"{folder}/{name}.json", False), {})
            places.notes.append(f"No {folder}/dataset_info.json lists {name}, so its file is a guess. Check it.")
            continue
        columns = {_FACTORY.get(theirs, theirs): column for theirs, column in (entry.get("columns") or {}).items()}
        if "file_name" in entry:
            rows.add(places.ours(str(info.parent / entry["file_name"]), False), columns)
        else:
            rows.add(entry.get("hf_hub_url") or name, columns, config=entry.get("subset"), split=entry.get("split"))
        unread = entry.keys() & {"num_samples", "folder", "script_url"}
        places.left_out |= {f"{name}.{key}": "It is not supported." for key in unread}
    return rows


def of_mlx(data: str, part: str, places: Places) -> Rows:
    """A folder with a file for each part, or a hub dataset."""
    rows = Rows()
    if file := places.find(f"{data}/{part}.jsonl"):
        rows.add(places.ours(str(file)), {})
    elif part == "train":
        rows.add(
            places.ours(data) if HUB_ID.fullmatch(data) and "/" in data else places.ours(f"{data}/train.jsonl", False),
            {},
        )
    return rows
