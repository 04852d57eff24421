"""What a job starts from: the base model, and the adapter if one was trained elsewhere."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tunecast.config.schema import Config
from tunecast.errors import InputError
from tunecast.sources import models
from tunecast.sources.models import CONFIG_FILES, TOKENIZER_FILES, TRAINED_ON, ModelSource
from tunecast.stages.tokenizer import ExportTokenizer
from tunecast.store.artifacts import Store
from tunecast.store.content import Content
from tunecast.tokenizer import template_edits


@dataclass
class Origin:
    model: ModelSource
    adapter: ModelSource | None
    form: Literal["nf4", "16bit"]
    double_quant: bool
    warnings: list[str]

    @property
    def model_config(self) -> Content:
        return self.model.content(CONFIG_FILES)

    @property
    def prequantized(self) -> bool:
        return bool(self.model.json("config.json").get("quantization_config"))

    def tokenizer_stage(self, config: Config) -> ExportTokenizer:
        own = self.adapter if self.adapter and self.adapter.has_tokenizer() else None
        settings = config.tokenizer
        return ExportTokenizer(
            source=(own or self.model).content(TOKENIZER_FILES),
            model_config=self.model_config,
            add_tokens=tuple(settings.add_tokens),
            add_special_tokens=tuple(settings.add_special_tokens),
            template=read_template(settings.chat_template, "tokenizer.chat_template"),
            template_args=dict(sorted(settings.template_args.items())),
            date=settings.date,
            base_tokenizer=self.model.content(TOKENIZER_FILES) if own and self.model.has_tokenizer() else None,
            label=(own or self.model).name,
        )


def read_template(setting: str | None, name: str) -> str | None:
    if setting is None or setting in template_edits.NAMED:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        built_in = f", or name a built-in one: {', '.join(template_edits.NAMED)}" * name.startswith("tokenizer")
        raise InputError(f"{name}: cannot read {setting[:200]}. Give a UTF-8 Jinja file{built_in}.") from error


def find(config: Config, store: Store, fetch: bool) -> Origin:
    adapter = _adapter(config.adapter, store, fetch) if config.adapter else None
    described = adapter.json("adapter_config.json") if adapter else {}
    name = config.model or described.get("base_model_name_or_path")
    if adapter and adapter.folder is None:
        return Origin(ModelSource(str(name), None), adapter, "16bit", False, [])
    if not name or (not config.model and name.startswith((".", "/")) and not Path(name).is_dir()):
        raise InputError(f"The adapter's base model is {name or 'not named'}, which is not here. Set model to it.")
    name = str(Path(name).absolute()) if not config.model and Path(name).is_dir() else name
    revision = config.revision or (None if config.model else described.get("revision"))
    model = models.find(name, store, revision=revision, fetch=fetch)
    if model.folder and not model.has("config.json"):
        hint = " It is an adapter: name it under adapter." * model.has("adapter_config.json")
        raise InputError(f"{name} has no config.json, so it is not a Hugging Face model.{hint}")
    if model.folder and not model.has_weights():
        raise InputError(f"{name} holds no weights: expected model.safetensors or pytorch_model.bin.")
    origin = Origin(model, adapter, config.train.base, config.train.double_quant, [])
    if adapter and "base" not in config.train.model_fields_set:
        noted = adapter.json(TRAINED_ON)
        origin.form, origin.double_quant = noted.get("base", "16bit"), noted.get("double_quant", False)
        if not noted and not origin.prequantized:
            origin.warnings.append(
                "The adapter is taken as trained on 16-bit weights. After QLoRA, set train.base=nf4."
            )
    if origin.prequantized and config.merge.onto != "trained" and not config.merge.original:
        raise InputError(f"merge.onto is {config.merge.onto}, but {name} is stored in 4 bits. Set merge.original too.")
    if adapter and (config.tokenizer.add_tokens or config.tokenizer.add_special_tokens):
        raise InputError("New tokens need training, so they cannot be added to an adapter that is already trained.")
    return origin


def _adapter(name: str, store: Store, fetch: bool) -> ModelSource:
    found = models.find(name, store, fetch=fetch)
    if found.folder and not found.has("adapter_config.json"):
        saved = [path.parent for path in found.folder.glob("checkpoint-*/adapter_config.json")]
        hint = (
            f" Name one of its checkpoints, such as {max(saved, key=lambda path: (len(path.name), path))}."
            if saved
            else ""
        )
        raise InputError(f"{name} has no adapter_config.json, so it is not a PEFT adapter.{hint}")
    return found
