"""`tunecast export ID`: the config of an adapter in the store or on the hub. The rest is as `run`."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from tunecast.commands.cache import adapter_named
from tunecast.config.load import ConfigSource, load_config, model_named
from tunecast.config.schema import Config
from tunecast.errors import InputError
from tunecast.sources import models
from tunecast.store import files, records
from tunecast.store.artifacts import Store


def open_config(source: ConfigSource, overrides: Sequence[str], store: Store) -> tuple[Config, str | None]:
    """`source` may also be an adapter's id, whose recorded config is then used. A trained one's id is returned."""
    is_id = isinstance(source, str) and re.fullmatch(r"(train/|phase/|adapter/)?[0-9a-f]{8,32}", source)
    if not is_id or Path(str(source)).exists():
        return load_config(_adapter_on_hub(source, store) or source, overrides), None
    adapter = adapter_named(store, str(source))
    record = next((each for each in records.runs(store) if each.artifacts["adapter"] == adapter), None)
    if record is None:
        raise InputError(
            f"{adapter} has no run record. Export a config that sets model to its base, and adapter to "
            f"{store.home(adapter)}/files/adapter"
        )
    settings = {key: value for key, value in record.config.items() if key != "output"}
    if adapter.startswith(("train/", "phase/")):
        return load_config(settings, overrides), adapter
    return load_config(settings | {"adapter": str(_with_its_tokenizer(store, record))}, overrides), None


def _adapter_on_hub(source: ConfigSource, store: Store) -> dict[str, str] | None:
    """Only a repository's files tell an adapter from a model."""
    named = model_named(source) if isinstance(source, str) else None
    if not named or named.get("model") != source or Path(named["model"]).is_absolute():
        return None
    found = models.find(named["model"], store, fetch=not store.read_only)
    adapts = found.has("adapter_config.json") and not found.has("config.json")
    return {"name": named["name"], "adapter": found.name} if adapts else None


def _with_its_tokenizer(store: Store, record: records.RunRecord) -> Path:
    """A folder that stands in for the one that an adapter was imported from."""
    folder = store.root / "downloads" / record.artifacts["adapter"]
    with files.lock(folder):
        for role in ("tokenizer", "adapter"):
            found = store.find(record.artifacts[role])
            if not found or store.damage(found):
                raise InputError(f"{record.artifacts[role]} is damaged. Export the adapter from its own folder.")
            shutil.copytree(found.path / role, folder, dirs_exist_ok=True)
    return folder
