"""The second half of the job: from an adapter to checked files."""

import dataclasses
from dataclasses import dataclass

from tunecast.checks import scores
from tunecast.config.quants import QUANTS
from tunecast.config.schema import Config
from tunecast.engine.runner import Runner
from tunecast.job import resources, training
from tunecast.job.origin import Origin, read_template
from tunecast.job.training import Trained
from tunecast.llamacpp.tools import Tools
from tunecast.model.base import Base
from tunecast.results import Findings
from tunecast.sources import models
from tunecast.stages.convert import MODEL, Convert
from tunecast.stages.imatrix import IMATRIX, Imatrix
from tunecast.stages.lora import ConvertLora
from tunecast.stages.merge import Merge
from tunecast.stages.quantize import Quantize
from tunecast.stages.reference import Summary
from tunecast.stages.stamp import Serving, Stamp
from tunecast.stages.verify import Measured, Standard, Verify
from tunecast.store.artifacts import Artifact


@dataclass
class Export:
    """One file on its way out."""

    quant: str
    quantized: Artifact
    stamped: Artifact
    imatrix: bool = False
    measured: Measured | None = None
    findings: Findings = dataclasses.field(default_factory=Findings)


def summary(reference: Artifact) -> Summary:
    return Summary.model_validate_json((reference.path / "summary.json").read_bytes())


def serving(config: Config, data: Artifact | None) -> Serving:
    return Serving(
        name=config.name,
        system=config.data.system,
        template=read_template(config.export.chat_template, "export.chat_template"),
        stops=tuple(data.facts.get("stops", ())) if data else (),
        extra_stops=tuple(config.export.stop),
        metadata=tuple(sorted(config.export.metadata.items())),
    )


class Exporting:
    def __init__(self, config: Config, origin: Origin, run: Runner, tools: Tools, trained: Trained) -> None:
        self.config, self.origin, self.run, self.tools, self.trained = config, origin, run, tools, trained
        self.moved: Artifact | None = None
        """The merged model's own reference, when merging onto the original weights moves it on purpose."""

    @property
    def samples(self) -> int:
        """The rows that the final figures are taken on. With `auto`, the rest of the reference makes the choice."""
        recorded = self.trained.reference.facts.get("rows", 2 * self.trained.samples)
        choosing = "auto" in self.config.export.quants
        return min(self.trained.samples, (recorded + 1) // 2 if choosing else recorded)

    @property
    def against(self) -> str:
        return "the merged model" if self.moved else "the model as trained"

    def original(self) -> Base:
        named, fetch = self.config.merge.original, not self.run.planning
        weights = models.find(named, self.run.store, fetch=fetch).weights(fetch) if named else self.trained.base.weights
        return Base(weights, "16bit", trust_remote_code=self.config.trust_remote_code)

    def reference_on(self, base: Base, name: str) -> Artifact | None:
        if base == self.trained.base:
            return None
        as_trained = self.trained.reference.part("reference.json")
        stage = dataclasses.replace(self.trained.reference_stage, base=base, as_trained=as_trained)
        return training.reference(self.run, stage, name)

    def base_to_merge(self) -> Base:
        self.run.reach("merge")
        if self.config.merge.onto == "trained":
            return self.trained.base
        other = self.reference_on(self.original(), "merge")
        if other and other.made and self.config.merge.onto == "best":
            losses = [
                scores.figures(summary(each).trained[: other.facts["rows"]]).loss or 0
                for each in (self.trained.reference, other)
            ]
            kept = "original" if losses[1] < losses[0] else "trained"
            self.run.result.warn(
                f"merge.onto best keeps the {kept} weights: held-out loss is {losses[0]:.4f} on the weights that "
                f"training saw, and {losses[1]:.4f} on the original ones."
            )
            if kept == "trained":
                return self.trained.base
        self.moved = other
        return self.original()

    def merge(self, base: Base, with_adapter: bool = True, name: str = "merge") -> Artifact:
        trained = self.trained
        stage = Merge(
            adapter=trained.adapter.part("adapter") if with_adapter else None,
            base=base,
            model_config=self.origin.model_config,
            layout=trained.architecture.part("layout.json"),
            rows=trained.rows,
            tokenizer=trained.tokenizer.part("tokenizer"),
            dtype=self.config.merge.dtype,
        )
        self.run.reach(name)
        if not (self.run.planning or self.run.has(stage)):
            resources.check_disk(self.config, self.run.store, trained.architecture.facts, to_download=False)
        return self.run.step(stage, name)

    def convert(self, merged: Artifact, name: str = "convert") -> Artifact:
        vocabulary = self.trained.vocabulary.part("vocabulary.gguf")
        return self.run.step(
            Convert(merged.part(), vocabulary, merged.facts.get("type", ""), self.tools.converter), name
        )

    def imatrix(self, converted: Artifact) -> Artifact:
        assert self.trained.data
        texts = self.trained.data.part("texts.jsonl")
        return self.run.step(Imatrix(converted.part(MODEL), texts, self.tools.for_checks()), early=True)

    def wants_imatrix(self, quant: str) -> bool:
        return QUANTS[quant].needs_imatrix or (self.config.export.imatrix and QUANTS[quant].bits < 8)

    def quantize(self, converted: Artifact, quant: str, imatrix: bool, name: str = "quantize") -> Artifact:
        matrix = self.imatrix(converted).part(IMATRIX) if imatrix else None
        stage = Quantize(converted.part(MODEL), converted.facts.get("type", ""), quant, matrix, self.tools.runtime)
        return self.run.step(stage, name, quant if name == "quantize" else None)

    def stamp(self, quantized: Artifact, quant: str) -> Artifact:
        vocabulary = self.trained.vocabulary.part("vocabulary.gguf")
        stage = Stamp(quantized.part(MODEL), quant, vocabulary, serving(self.config, self.trained.data))
        return self.run.step(stage, quant=quant)

    def standard(self, moved: Artifact | None) -> Standard:
        return Standard(
            reference=self.trained.reference.part("reference.json"),
            merged_reference=moved.part("reference.json") if moved else None,
            tokenizer=self.trained.tokenizer.part("tokenizer"),
            samples=self.samples,
            max_tokens=self.config.verify.max_tokens,
        )

    def verify_stage(self, file: Artifact, quant: str) -> Verify:
        return Verify(
            file=file.part(MODEL),
            quant=quant,
            standard=self.standard(self.moved),
            runtime=self.tools.for_checks(),
            model_config=self.origin.model_config,
            accept_differences=self.config.verify.accept_token_differences,
            own_template=bool(self.config.export.chat_template),
        )

    def limit(self, quant: str) -> float:
        return self.config.verify.max_kl or QUANTS[quant].max_kl

    def verify(self, export: Export) -> None:
        self.run.reach("verify")
        self._judge(
            export, self.run.step(self.verify_stage(export.stamped, export.quant), quant=export.quant), self.against
        )

    def lora(self) -> Export:
        """The adapter as a GGUF LoRA, checked on the original base, which is where people will load it."""
        trained, base = self.trained, self.original()
        parts = trained.adapter.part("adapter"), trained.architecture.part("layout.json"), self.origin.model_config
        file = self.run.step(ConvertLora(*parts, trained.rows, self.tools.converter))
        moved = self.reference_on(base, "lora")
        plain = self.convert(self.merge(base, with_adapter=False, name="lora"), "lora")
        stage = Verify(plain.part(MODEL), "F16", self.standard(moved), self.tools.for_checks(), lora=file.part(MODEL))
        export = Export("LoRA", file, file)
        self._judge(export, self.run.step(stage, "lora"), "the adapter on the original weights", "F16")
        return export

    def _judge(self, export: Export, verified: Artifact, against: str, as_type: str | None = None) -> None:
        if verified.made and not self.run.store.damage(verified):
            export.measured = Measured.load(verified.path)
            export.findings = export.measured.verdict(self.limit(as_type or export.quant), against)

    def free(self, *artifacts: Artifact) -> None:
        if self.config.export.free_scratch and not self.run.planning:
            for artifact in artifacts:
                self.run.store.free(artifact)
