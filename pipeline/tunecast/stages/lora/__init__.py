"""Converts the adapter alone to a GGUF LoRA, for `llama-server --lora`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecast.engine.run import Run
from tunecast.engine.stage import Stage
from tunecast.engine.step import step
from tunecast.llamacpp.toolchain import Converter
from tunecast.model.base import Layout
from tunecast.stages.convert import converted
from tunecast.stages.lora.factors import write_lora
from tunecast.stages.merge import Merged, merged_folder, original_base
from tunecast.stages.reference import Recorded
from tunecast.stages.stamp import FileFacts
from tunecast.stages.values import MODEL, File, Rehearsal, Tuned
from tunecast.stages.verify import Checked, Measured, Standard, Verify, limit, report
from tunecast.stages.verify.diagnosis import stop_on_failure
from tunecast.store.content import Content
from tunecast.store.hashing import sha256


@step("lora", when=lambda config: config.export.lora)
def export_lora(
    run: Run, others: Sequence[Checked], tuned: Tuned, rehearsal: Rehearsal, reference: Recorded
) -> Checked | None:
    """It is checked on the original base, which is where people will load it."""
    assert tuned.adapter
    parts = tuned.adapter, rehearsal.layout, tuned.source.model_config
    made = run.obtain(ConvertLora(*parts, tuned.embedding_rows, run.tools.converter))
    file = File((), role="lora", moved=reference.on(run, base := original_base(run, tuned)))
    file = file.then("lora", made, "LoRA", sha256=made.facts.sha256)
    plain = converted(run, Merged(merged_folder(run, tuned, base, None)), rehearsal)
    standard = Standard.of(run, file, tuned, reference)
    stage = Verify(plain.content, "F16", standard, run.tools.for_checks(), lora=file.content)
    measured = Measured.load(run.obtain(stage).path)
    findings = measured.verdict(limit(run, "F16"), "the adapter on the original weights")
    checked = report(run, Checked(file, measured, findings, stage))
    stop_on_failure(run, [*others, checked], tuned, reference)
    return checked


@dataclass(frozen=True)
class ConvertLora(Stage[FileFacts]):
    kind = "lora"
    worker = "merge"

    adapter: Content
    layout: Content
    model_config: Content
    rows: int
    converter: Converter

    def run(self, out: Path, log: Path) -> FileFacts:
        layout = Layout.model_validate_json(self.layout.path.read_bytes())
        write_lora(self.converter, self.adapter.path, layout, self.model_config.path, self.rows, out / MODEL, log)
        return FileFacts(sha256=sha256(out / MODEL))
