"""The first half of the job: from the config to an adapter with its reference."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from tunecast import progress
from tunecast.config.quants import AUTO
from tunecast.config.schema import Config
from tunecast.data.shapes import Columns
from tunecast.engine import reasons
from tunecast.engine.runner import Runner
from tunecast.errors import CheckError, InputError
from tunecast.job import recorded, resources
from tunecast.job.origin import Origin, read_template
from tunecast.llamacpp import native
from tunecast.llamacpp.tools import Tools
from tunecast.model.base import Base
from tunecast.results import Findings, StageResult
from tunecast.sources import tables
from tunecast.sources.models import ADAPTER_FILES
from tunecast.stages.adapter import ImportAdapter
from tunecast.stages.data import PrepareData
from tunecast.stages.preflight import Architecture, Preflight, Vocabulary
from tunecast.stages.reference import RecordReference
from tunecast.stages.train import Train
from tunecast.store import files, records
from tunecast.store.artifacts import Artifact
from tunecast.store.content import UNKNOWN, describe
from tunecast.store.hashing import digest

FEWEST_SAMPLES, MOST_SAMPLES = 20, 200
CHECK_BUDGET = 1.5e12
"""Parameters times tokens."""


@dataclass
class Trained:
    """What the export starts from."""

    tokenizer: Artifact
    data: Artifact | None
    architecture: Artifact
    vocabulary: Artifact
    adapter: Artifact
    base: Base
    rows: int
    reference: Artifact
    reference_stage: RecordReference
    samples: int


class Training:
    def __init__(self, config: Config, origin: Origin, run: Runner, tools: Tools, adapter_id: str | None) -> None:
        """`adapter_id` holds `export` to one adapter in the store, whatever has become of its dataset."""
        self.config, self.origin, self.run, self.tools, self.adapter_id = config, origin, run, tools, adapter_id
        self._dataset: list[str] = []

    def tokenizer(self) -> Artifact:
        return self.run.step(self.origin.tokenizer_stage(self.config))

    def data_files(self) -> tuple[tuple[tables.DataFile, ...], tuple[tables.DataFile, ...]] | None:
        """Found before any stage runs, so that a mistyped path costs no time."""
        settings, store, fetch = self.config.data, self.run.store, not self.run.planning
        if self.adapter_id or not (settings.train or settings.eval):
            return None
        try:
            found = (
                tables.resolve(settings.train, "train", store, fetch),
                tables.resolve(settings.eval, "test", store, fetch),
            )
        except tables.MissingData:
            if self.run.may_train or not self._record():
                raise
            return None
        self._dataset = [each.file.digest for each in found[0]]
        return found

    def data(self, tokenizer: Artifact, found: tuple[tuple[tables.DataFile, ...], ...] | None) -> Artifact | None:
        self.run.reach("data")
        if found is None:
            return self._recorded_data("The dataset is not here") if self.adapter_id or self.config.data.train else None
        settings = self.config.data
        columns = Columns.of(settings)
        holdout = None if found[1] else settings.holdout
        length, strict = self.config.train.max_length, settings.bad_rows == "stop"
        return self.run.step(
            PrepareData(tokenizer.part("tokenizer"), found[0] or found[1], found[1], columns, holdout, length, strict)
        )

    def architecture(self) -> Artifact:
        settings = self.config.train
        modules = () if self.origin.adapter else (tuple(settings.target_modules), tuple(settings.modules_to_save))
        return self.run.step(
            Architecture(self.origin.model_config, self.config.trust_remote_code, *modules), "preflight"
        )

    def vocabulary(self, tokenizer: Artifact, rows: int) -> Artifact:
        tools = self.tools
        stage = Vocabulary(tokenizer.part("tokenizer"), self.origin.model_config, rows, tools.converter, tools.runtime)
        vocabulary = self.run.step(stage, "preflight")
        if vocabulary.facts.get("known", True):
            return vocabulary
        if tools.may_build and tools.runtime != native.runtime() and (native.is_built() or not native.missing_tool()):
            tools.require_native()
            return self.vocabulary(tokenizer, rows)
        raise InputError(
            f"{tools.runtime.version} cannot run the architecture {vocabulary.facts['architecture']}. "
            "Install cmake, make "
            "and a C++ compiler so that a newer one can be built, or set llamacpp.folder to your own build."
        )

    def preflight(self, tokenizer: Artifact, vocabulary: Artifact, data: Artifact | None) -> None:
        texts, held_out = (data.part("texts.jsonl"), data.part("held_out.jsonl")) if data else (None, None)
        accept = self.config.verify.accept_token_differences
        stage = Preflight(
            tokenizer.part("tokenizer"), vocabulary.part("vocabulary.gguf"), self.tools.runtime, texts, held_out, accept
        )
        rehearsed = self.run.step(stage)
        if not rehearsed.made or not (rehearsed.path / "findings.json").exists():
            return
        findings = Findings(**files.read_json(rehearsed.path / "findings.json"))
        self.run.result.extend(findings, "vocabulary")
        if findings.failures:
            self.run.note(StageResult(name="preflight", status="failed", reason=findings.failures[0].detail))
            raise CheckError(f"The rehearsal of the export failed, so nothing was trained.\n{findings.failure_text()}")

    def imported(self, tokenizer: Artifact, architecture: Artifact) -> tuple[Artifact, int]:
        """The adapter, and the embedding rows of the model that it makes."""
        assert self.origin.adapter
        source = self.origin.adapter.weights(not self.run.planning, ADAPTER_FILES)
        adapter = self.run.step(ImportAdapter(source, architecture.part("layout.json")), early=True)
        if not (adapter.made and tokenizer.made):
            return adapter, 0
        size, rows = tokenizer.facts["size"], adapter.facts["rows"]
        declared = self.origin.model.json("config.json").get("vocab_size", tokenizer.facts["rows"])
        have = rows or max(declared, tokenizer.facts["base_size"], adapter.facts["trained_rows"])
        if size > have:
            raise InputError(
                f"The adapter's tokenizer has {size:,} tokens, but the embedding has only {have:,} rows. The new rows "
                "were not saved with the adapter, which needs modules_to_save or trainable_token_indices for that."
            )
        if not self.run.planning:
            recorded.remember_import(self.run.store, self.config, self.origin, adapter, tokenizer)
        return adapter, rows or max(have, tokenizer.facts["rows"])

    def train_stage(self, tokenizer: Artifact, data: Artifact, fetch: bool) -> Train:
        return Train(
            samples=data.part("train"),
            base=self.origin.model.weights(fetch),
            rows=tokenizer.facts.get("rows", 0),
            new_tokens=tokenizer.part("new_tokens.json"),
            settings=self.config.train.recipe(),
            micro_batch=self.config.train.batch_size,
            machine=self.config.train.machine(),
            name=self.config.name,
            tokenizer=tokenizer.part("tokenizer"),
            held_out=data.part("held_out.jsonl"),
            trust_remote_code=self.config.trust_remote_code,
            checkpoints=self.run.store.root / "checkpoints",
        )

    def stored_adapter(self, tokenizer: Artifact, data: Artifact) -> str | None:
        """For `export`: the id of the recorded adapter, when the stage's own key does not lead to one."""
        stage = self.train_stage(tokenizer, data, not self.run.planning)
        if not self.adapter_id and (self.run.has(stage) or f"#{UNKNOWN}" in stage.inputs.values()):
            return None
        record = self._record()
        found = self.run.store.find(record.artifacts["adapter"]) if record else None
        if found and found.manifest.inputs["base"] == stage.inputs["base"]:
            if not self.adapter_id:
                self._tell("The rows are now prepared differently, so the adapter of the recorded run is exported.")
            return found.manifest.id
        nearest = reasons.nearest(stage.inputs, self.run.store.all("train"))
        differs = f" The nearest one differs: {reasons.reason(stage.inputs, nearest)}." if nearest else ""
        raise InputError(f"{NO_ADAPTER}{differs}")

    def train(self, tokenizer: Artifact, data: Artifact, architecture: Artifact) -> Artifact:
        self.run.reach("train")
        stage = self.train_stage(tokenizer, data, fetch=False)
        if not self.run.planning and (self.run.redo == "train" or not self.run.has(stage)):
            resources.check_disk(self.config, self.run.store, architecture.facts, stage.base.digest == UNKNOWN)
            if self.run.may_train:
                resources.check_memory(self.config, architecture.facts)
            stage = self.train_stage(tokenizer, data, fetch=True)
            self.expect_checks(architecture, data)
        adapter = self.run.step(stage)
        if not self.run.planning:
            files.remove(stage.checkpoints / adapter.manifest.key)
        if adapter.facts.get("device") == "cuda":
            # Liger patches transformers for the whole process, and the reference may have to run on the CPU.
            self.run.close()
        return adapter

    def samples(self, architecture: Artifact, data: Artifact | None) -> int:
        """Unless they are set, as many held-out rows as the model's size makes affordable."""
        per_row = architecture.facts.get("parameters", 1) * (data.facts.get("example_tokens", 1) if data else 1)
        return self.config.verify.samples or max(FEWEST_SAMPLES, min(MOST_SAMPLES, int(CHECK_BUDGET / per_row)))

    def expect_checks(self, architecture: Artifact, data: Artifact | None) -> None:
        quants = self.config.export.quants
        checked = len(quants) + 6 * (AUTO in quants)
        rows = min(self.samples(architecture, data), data.facts["examples"]) if data else 12
        tokens = rows * (data.facts["example_tokens"] if data else 64)
        self.tools.expect(architecture.facts["parameters"], tokens * checked)

    def reference_stage(
        self, tokenizer: Artifact, data: Artifact | None, adapter: Artifact, base: Base, rows: int, samples: int
    ) -> RecordReference:
        settings = self.config.verify
        # `auto` chooses on rows of its own, so that the final figures are not flattered by the choice.
        wanted = samples * (2 if AUTO in self.config.export.quants else 1)
        return RecordReference(
            adapter=adapter.part("adapter"),
            base=base,
            rows=rows,
            tokenizer=tokenizer.part("tokenizer"),
            held_out=data.part("held_out.jsonl") if data else None,
            stops=tuple(data.facts.get("stops", ())) if data else (),
            samples=min(wanted, data.facts.get("examples", wanted)) if data else 0,
            max_tokens=settings.max_tokens,
            minutes=settings.reference_minutes,
            device=self.config.train.device,
        )

    def remember(
        self, tokenizer: Artifact, data: Artifact, adapter: Artifact, reference: Artifact | None = None
    ) -> None:
        if self.run.planning or not self._dataset:
            return
        made = {"tokenizer": tokenizer, "data": data, "adapter": adapter, "reference": reference}
        record = records.RunRecord(
            name=self.config.name,
            config=recorded.stored_config(self.config),
            settings=self._settings(),
            dataset=self._dataset,
            artifacts={role: artifact.manifest.id for role, artifact in made.items() if artifact},
        )
        records.save_run(self.run.store, record)

    def _settings(self) -> str:
        """Names files as another machine would: without their folders."""
        config, data = self.config, self.config.data
        sources = [[Path(each.path.partition("?")[0]).name, each.config, each.split, each.sheet] for each in data.train]
        columns = [data.system, data.prompt, data.response, data.text, bool(data.eval) or data.holdout]
        template = read_template(config.tokenizer.chat_template, "tokenizer.chat_template")
        tokenizer = config.tokenizer.model_copy(update={"chat_template": template})
        return digest([sources, columns, config.train.max_length, describe(config.train.recipe()), describe(tokenizer)])

    def _record(self) -> records.RunRecord | None:
        """The newest run with these settings and this dataset: by its bytes if it is here, or else by its place."""
        found = records.runs(self.run.store)
        if self.adapter_id:
            return next(record for record in found if record.artifacts["adapter"] == self.adapter_id)
        found = [each for each in found if each.settings == self._settings() and self._dataset in ([], each.dataset)]
        place = recorded.dataset_place(recorded.stored_config(self.config))
        found = [each for each in found if recorded.dataset_place(each.config) == place] or found
        found = [each for each in found if each.name == self.config.name] or found
        # One file that has changed over time is one project. Several files with equal settings may be several.
        places = {recorded.dataset_place(each.config): each.artifacts["adapter"] for each in reversed(found)}
        if len(places) > 1 and len({tuple(each.dataset) for each in found}) > 1:
            listed = "".join(f"\n  {adapter}, trained on {where}" for where, adapter in places.items())
            raise InputError(
                f"{place} is not here, and runs on several datasets have these settings. "
                f"Name the adapter, as in `tunecast export ID`:{listed}"
            )
        return next(iter(found), None)

    def _recorded_data(self, why: str) -> Artifact:
        record = self._record()
        assert record
        place = recorded.dataset_place(record.config)
        self._tell(f"{why}, so the rows that {record.name} read from {place} on {record.created[:10]} are used.")
        return self.run.adopt(record.artifacts["data"], "data")

    def _tell(self, text: str) -> None:
        if not self.run.planning:
            progress.say(text)
        self.run.result.warn(text)


NO_ADAPTER = "The store has no adapter for this config, and `export` never trains. Use `tunecast run`."


def reference(run: Runner, stage: RecordReference, name: str) -> Artifact:
    """A reference with more samples serves for fewer, and one with fewer is extended."""
    siblings = [
        each for each in run.store.all(stage.kind) if reasons.changed(each.manifest.inputs, stage.inputs) == ["samples"]
    ]
    siblings = sorted(
        (each for each in siblings if not run.store.damage(each)), key=lambda each: each.manifest.inputs["samples"]
    )
    if run.has(stage) or not siblings or run.redo == name:
        return run.step(stage, name)
    if longer := [each for each in siblings if each.manifest.inputs["samples"] > stage.samples]:
        return run.step(dataclasses.replace(stage, samples=longer[0].manifest.inputs["samples"]), name)
    return run.step(dataclasses.replace(stage, shorter=siblings[-1].part("reference.json")), name)
