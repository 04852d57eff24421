"""Configs in run records, from which an adapter can be exported by its id."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunecast.config.load import ConfigSource, load_config
from tunecast.config.schema import Config
from tunecast.errors import InputError
from tunecast.job.origin import Origin
from tunecast.store import files, maintenance, records
from tunecast.store.artifacts import Artifact, Store


def open_config(source: ConfigSource, overrides: Sequence[str], store: Store) -> tuple[Config, str | None]:
    """`source` may also be an adapter's id, whose recorded config is then used. A trained one's id is returned."""
    is_id = isinstance(source, str) and re.fullmatch(r"(train/|adapter/)?[0-9a-f]{8,32}", source)
    if not is_id or Path(str(source)).exists():
        return load_config(source, overrides), None
    adapter = maintenance.adapter_named(store, str(source))
    record = next((each for each in records.runs(store) if each.artifacts["adapter"] == adapter), None)
    if record is None:
        raise InputError(
            f"{adapter} has no run record. Export a config that sets model to its base, and adapter to "
            f"{store.home(adapter)}/files/adapter"
        )
    settings = {key: value for key, value in record.config.items() if key != "output"}
    if adapter.startswith("train/"):
        return load_config(settings, overrides), adapter
    return load_config(settings | {"adapter": str(_with_its_tokenizer(store, record))}, overrides), None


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


def remember_import(store: Store, config: Config, origin: Origin, adapter: Artifact, tokenizer: Artifact) -> None:
    """The pinned tokenizer already holds its settings, and the sample rows may be gone when the record is used."""
    stored = stored_config(config)
    stored.update(model=origin.model.name, revision=origin.model.revision, tokenizer={})
    stored["train"] = {"base": origin.form, "double_quant": origin.double_quant}
    stored["data"] = {"system": config.data.system}
    stored.pop("gate", None)
    made = {"adapter": adapter.manifest.id, "tokenizer": tokenizer.manifest.id}
    records.save_run(store, records.RunRecord(name=config.name, config=stored, settings="", dataset=[], artifacts=made))


def stored_config(config: Config) -> dict[str, Any]:
    """Without the query and password of a data URL, which may hold a token."""
    from tunecast.sources.download import public

    stored = config.model_dump(mode="json", exclude_unset=True)
    for source in (source for key in ("train", "eval") for source in stored.get("data", {}).get(key, ())):
        source["path"] = public(source["path"])
    return stored


def dataset_place(stored: dict[str, Any]) -> str:
    return ", ".join(source["path"] for source in stored.get("data", {}).get("train", ()))
