"""Writes the small files of a release, and lists all that its output folder is to hold."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from tunecast.engine.stage import Facts, Stage
from tunecast.llamacpp import header as headers
from tunecast.ollama import modelfile
from tunecast.report import card, page
from tunecast.results import Result
from tunecast.sources.models import TRAINED_ON, read_settings
from tunecast.store import files
from tunecast.store.content import Content, unkeyed
from tunecast.store.hashing import file_digest


@dataclass(frozen=True)
class Entry:
    name: str
    content: Content
    quant: str | None = None


@dataclass(frozen=True)
class Bundle(Stage):
    """Its facts say where in the store each file of the output folder is, so that a release can be restored."""

    kind = "publish"

    entries: tuple[Entry, ...]
    system: str | None
    model: str
    base: dict[str, object]
    context: int | None
    longest: int
    verdict: str
    result: Result = unkeyed()

    def run(self, out: Path, log: Path) -> Facts:
        by_name = {entry.name: entry.content.path for entry in self.entries}
        result = self.result.model_copy(deep=True)
        quants = {entry.quant: entry for entry in self.entries if entry.quant}
        for file in result.files:
            file.path = Path(quants[file.quant].name)
        for stage in result.stages:
            stage.path = None
        self._write_adapter(by_name["adapter"], by_name["tokenizer"], out / "adapter")
        main = min((file for file in result.files if file.quant != "LoRA"), key=lambda file: file.bytes)
        written = modelfile.compose(headers.read(by_name[main.path.name]), self.context, self.longest)
        if written.template:
            (out / "Modelfile").write_text(written.text(main.path.name), encoding="utf-8")
        result.warn(*written.warnings)
        (out / "README.md").write_text(card.write(result, self.system, bool(written.template)), encoding="utf-8")
        page.write(result, out)
        listed = {}
        for entry in self.entries:
            inside = files.listing(entry.content.path) if entry.content.path.is_dir() else {"": entry.content.path}
            for name, path in inside.items():
                target = f"{entry.name}/{name}".rstrip("/")
                stored = path.name if entry.quant or entry.name == "merged" else f"{entry.name}/{name}"
                if not (out / target).exists():
                    listed[target] = {"artifact": entry.content.origin, "file": stored, "digest": file_digest(path)}
        made = {quant: entry.content.origin for quant, entry in quants.items()}
        return {"listed": listed, "files": made, "warnings": written.warnings}

    def _write_adapter(self, adapter: Path, tokenizer: Path, out: Path) -> None:
        """PEFT's layout, with the base's name and the tokenizer, so that the folder stands on its own."""
        shutil.copytree(tokenizer, out)
        config = read_settings(adapter / "adapter_config.json") | {"base_model_name_or_path": self.model}
        (out / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
        files.write_json(out / TRAINED_ON, self.base)
