"""Converts the adapter alone to a GGUF LoRA, for `llama-server --lora`."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecast.engine.run import Run
from tunecast.engine.stage import Stage
from tunecast.engine.step import step
from tunecast.errors import InputError
from tunecast.llamacpp import converter
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.toolchain import Converter
from tunecast.model import config_files
from tunecast.model.base import Layout, canonical
from tunecast.stages.convert import converted
from tunecast.stages.merge import Merged, merged_folder, original_base
from tunecast.stages.reference import Recorded
from tunecast.stages.stamp import FileFacts
from tunecast.stages.values import MODEL, File, Rehearsal, Tuned
from tunecast.stages.verify import Checked, Measured, Standard, Verify, limit, report
from tunecast.stages.verify.diagnosis import stop_on_failure
from tunecast.store.content import Content
from tunecast.store.hashing import sha256

NOT_PLAIN = "A GGUF LoRA holds plain LoRA factors only, so no DoRA, new tokens, saved modules or experts"


@step("lora", when=lambda config: config.export.lora)
def export_lora(
    run: Run, others: Sequence[Checked], tuned: Tuned, rehearsal: Rehearsal, reference: Recorded
) -> Checked | None:
    """It is checked on the original base, which is where people will load it."""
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
        from safetensors.torch import save_file

        from tunecast.stages.merge.adapter import Adapter

        adapter = Adapter(self.adapter.path, Layout.model_validate_json(self.layout.path.read_bytes()))
        # The format has one alpha and no rsLoRA, so each layer's scale goes into its factors. Alpha 0 means scale 1.
        tensors: dict[str, object] = {}
        for name in adapter.unplaced():
            if name.endswith(".lora_A.weight") and ".experts" not in name:
                down, up = adapter.factors(module := canonical(name).removesuffix(".lora_A.weight"))
                tensors |= {name: down, name.replace("lora_A", "lora_B"): up * adapter.scale(module)}
        if others := adapter.unplaced():
            raise InputError(f"{NOT_PLAIN}. The adapter has {others[0]}. Set export.lora=false.")
        with tempfile.TemporaryDirectory(dir=out) as temporary:
            folder = Path(temporary)
            save_file(tensors, folder / "adapter_model.safetensors")
            (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": 0}))
            source = self.model_config.path
            config_files.write(folder, config_files.pinned(source, self.rows, "float16"), source, None)
            converter.convert_lora(self.converter, folder, folder, folder / MODEL, log)
            written = headers.read(folder / MODEL)
            # The converter names the file after its folder.
            kept = {key: written.fields[key] for key in ("general.architecture", "general.type")}
            headers.write(written.changed(dict(kept), without=("general.",)), out / MODEL)
        return FileFacts(sha256=sha256(out / MODEL))
