"""Converts a multimodal model's tower and projector to the GGUF that llama.cpp loads beside the model."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Made, Stage
from tunecast.engine.step import step
from tunecast.errors import CheckError, StageError
from tunecast.llamacpp import converter
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.eyes import Eyes
from tunecast.llamacpp.toolchain import Converter
from tunecast.model.base import Layout
from tunecast.outcome import Findings
from tunecast.sources.models import PROCESSOR_FILES
from tunecast.stages.merge import Merged
from tunecast.stages.source import Source
from tunecast.stages.values import MODEL, File, Tuned
from tunecast.store.content import Content
from tunecast.store.hashing import sha256
from tunecast.vision.sight import Sight, processor_settings

QUANT = "mmproj"


class ProjectorFacts(Facts):
    sha256: str | None = None
    """None when a model that was tuned on text has a tower that the converter cannot take."""


class ComparedFacts(Facts):
    findings: Findings


@step("projector")
def export_projector(run: Run, tuned: Tuned, merged: Merged) -> File | None:
    model, sight = tuned.source.model, tuned.base.sight
    if not (tuned.source.sees and any(map(model.has, PROCESSOR_FILES))):
        return None
    processor, folder = model.content(PROCESSOR_FILES), merged.made.part()
    made = converted_projector(run, tuned.source, merged, sight)
    if not made.facts.sha256:
        return None
    layout = tuned.architecture.part("layout.json")
    findings = run.obtain(CompareProjector(made.part(MODEL), folder, processor, tuned.adapter, layout)).facts.findings
    run.result.extend(findings, f"{run.config.name}-{QUANT}.gguf")
    if findings.failures:
        run.note(run.step.model_copy(update={"status": "failed", "reason": findings.failures[0].detail}))
        raise CheckError(f"The projector failed its checks, so nothing was published.\n{findings.failure_text()}")
    eyes = Eyes(made.part(MODEL), sight)
    return File((), role="projector", eyes=eyes).then("projector", made, QUANT, sha256=made.facts.sha256)


def converted_projector(run: Run, source: Source, merged: Merged, sight: Sight | None) -> Made[ProjectorFacts]:
    processor = source.model.content(PROCESSOR_FILES)
    return run.obtain(Projector(merged.made.part(), processor, merged.made.facts.type, sight, run.tools.converter))


@dataclass(frozen=True)
class Projector(Stage[ProjectorFacts]):
    kind = "projector"

    merged: Content
    processor: Content
    type: str
    sight: Sight | None
    converter: Converter

    def run(self, out: Path, log: Path) -> ProjectorFacts:
        with tempfile.TemporaryDirectory() as name:
            described = (self.processor.path / each for each in PROCESSOR_FILES)
            for file in (*self.merged.path.iterdir(), *filter(Path.exists, described)):
                (Path(name) / file.name).symlink_to(file)
            try:
                converter.convert_projector(self.converter, Path(name), plain := out / "plain", self.type.lower(), log)
            except StageError as error:
                if self.sight:
                    raise
                return ProjectorFacts(warnings=[f"The file takes text only, as no projector could be made: {error}"])
        headers.write(headers.read(plain).changed(self.sight.layout.header() if self.sight else {}), out / MODEL)
        plain.unlink()
        return ProjectorFacts(sha256=sha256(out / MODEL))


@dataclass(frozen=True)
class CompareProjector(Stage[ComparedFacts]):
    """By values, since a tuning of the projector can be too small a part of the whole for probabilities to show."""

    kind = "compare-projector"
    worker = "merge"

    file: Content
    merged: Content
    processor: Content
    adapter: Content | None
    layout: Content

    def run(self, out: Path, log: Path) -> ComparedFacts:
        findings, header = Findings(), headers.read(self.file.path)
        settings = processor_settings(self.processor.path)
        wrong = [
            f"its {name} is {found}, and the image processor's is {settings[name]}"
            for name in ("image_mean", "image_std")
            if name in settings
            and len(found := header.get(f"clip.vision.{name}", [])) == len(settings[name])
            and any(abs(ours - theirs) > 1e-5 for ours, theirs in zip(found, settings[name], strict=True))
        ]
        findings.add("image preprocessing", next(iter(wrong), None), "pixels are normalized as by the image processor")
        if self.adapter:
            self._tuning(findings)
        return ComparedFacts(findings=findings)

    def _tuning(self, findings: Findings) -> None:
        import gguf
        import numpy

        from tunecast.model.seeing import PROJECTOR, TOWER
        from tunecast.model.weights import Checkpoint
        from tunecast.stages.merge.adapter import Adapter

        def summary(values: numpy.ndarray) -> bytes:
            """Whatever their order. The converter may narrow them to float16."""
            return numpy.sort(numpy.abs(values).astype("float16").view("uint16"), None, "stable")[::97].tobytes()

        assert self.adapter
        layout, merged = (
            Layout.model_validate_json(self.layout.path.read_bytes()),
            Checkpoint.of_model(self.merged.path),
        )
        adapter = Adapter(self.adapter.path, layout)
        tuned = [name for name in merged.names if re.search(f"{TOWER}|{PROJECTOR}", name)]
        if tuned := [name for name in tuned if adapter.changes(layout.name_of(name))]:
            tensors = gguf.GGUFReader(self.file.path).tensors
            held = {summary(gguf.dequantize(each.data, each.tensor_type)) for each in tensors}
            lost = [name for name in tuned if summary(merged.read(name).float().numpy()) not in held]
            problem = f"it lacks the tuned values of {len(lost)} tensor(s), such as {lost[0]}" if lost else None
            findings.add("projector", problem, f"it holds all {len(tuned)} tuned tensors")
