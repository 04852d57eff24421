"""Merges the adapter into its base, as a 16-bit Hugging Face folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tunecast import progress
from tunecast.checks import scores
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Keep, Made, Stage
from tunecast.engine.step import step
from tunecast.model import config_files
from tunecast.model.base import Base, Layout
from tunecast.model.families import family
from tunecast.sources import models
from tunecast.stages import resources
from tunecast.stages.reference import Recorded, ReferenceFacts, Summary
from tunecast.stages.values import Tuned
from tunecast.store import files
from tunecast.store.content import Content
from tunecast.tokenizer.chat import Chat


class HalfFacts(Facts):
    type: str
    """F16 or BF16."""


@dataclass(frozen=True)
class Merged:
    made: Made[HalfFacts]
    moved: Made[Facts] | None = None


@step("merge")
def merge(run: Run, tuned: Tuned, reference: Recorded) -> Merged:
    onto, base, moved = run.config.merge.onto, tuned.base, None
    if onto != "trained":
        moved = reference.on(run, original := original_base(run, tuned))
        if moved and onto == "best" and not _original_is_better(run, reference, moved):
            moved = None
        else:
            base = original
    return Merged(merged_folder(run, tuned, base, tuned.adapter), moved)


def original_base(run: Run, tuned: Tuned) -> Base:
    named = run.config.merge.original
    weights = models.find(named, run.store, fetch=run.works).weights(run.works) if named else tuned.base.weights
    return Base(weights, "16bit", trust_remote_code=run.config.trust_remote_code, sight=tuned.base.sight)


def _original_is_better(run: Run, reference: Recorded, other: Made[ReferenceFacts]) -> bool:
    rows = other.facts.recorded_rows
    ours, theirs = (scores.figures(Summary.of(each).trained[:rows]).loss or 0 for each in (reference.made, other))
    run.result.warn(
        f"merge.onto best keeps the {'original' if theirs < ours else 'trained'} weights: held-out loss is {ours:.4f} "
        f"on the weights that training saw, and {theirs:.4f} on the original ones."
    )
    return theirs < ours


def merged_folder(run: Run, tuned: Tuned, base: Base, adapter: Content | None) -> Made[HalfFacts]:
    stage = Merge(
        adapter=adapter,
        base=base,
        model_config=tuned.source.model_config,
        layout=tuned.architecture.part("layout.json"),
        rows=tuned.embedding_rows,
        tokenizer=tuned.tokenizer,
        dtype=run.config.merge.dtype,
    )
    run.before(stage, lambda: resources.check_disk(run.config, run.store, tuned.architecture.facts, to_download=False))
    return run.obtain(stage)


@dataclass(frozen=True)
class Merge(Stage[HalfFacts]):
    kind = "merge"
    keep = Keep.SCRATCH
    libraries = ("torch",)
    worker = "merge"

    adapter: Content | None
    base: Base
    model_config: Content
    layout: Content
    rows: int
    tokenizer: Content
    dtype: str

    def run(self, out: Path, log: Path) -> HalfFacts:
        from tunecast.model import hardware

        hardware.reuse_freed_memory(any_size=True)
        return self.write(out, Chat.load(self.tokenizer.path).end_of_turn_id)

    def write(self, out: Path, end_of_turn: int | None) -> HalfFacts:
        import torch

        from tunecast.model.weights import Checkpoint
        from tunecast.stages.merge import merging

        layout = Layout.model_validate_json(self.layout.path.read_bytes())
        source = self.model_config.path
        # fp16 keeps three more bits of the adapter's change than bf16.
        wide = family(config_files.pinned(source, self.rows, "").get("model_type")).overflows_fp16
        dtype = "bfloat16" if self.dtype == "bf16" or (self.dtype == "auto" and wide) else "float16"
        adapter = self.adapter.path if self.adapter else None
        try:
            tied = merging.merge(self.base, adapter, layout, self.rows, getattr(torch, dtype), out)
        except merging.Overflow:
            if self.dtype != "auto":
                raise
            progress.say("  A weight is beyond the range of fp16, so the merge is stored in bf16.")
            dtype = "bfloat16"
            tied = merging.merge(self.base, adapter, layout, self.rows, torch.bfloat16, out)
        config = config_files.pinned(source, self.rows, dtype, tied)
        if any(name.endswith("_blocks") for name in Checkpoint.of_model(out).names):
            config["quantization_config"] = models.read_settings(self.base.weights.path / "config.json")[
                "quantization_config"
            ]
        config_files.write(out, config, source, end_of_turn)
        for file in [
            *files.listing(self.tokenizer.path).values(),
            *(source.glob("*.py") if "auto_map" in config else ()),
        ]:
            shutil.copyfile(file, out / file.name)
        return HalfFacts(type="BF16" if dtype == "bfloat16" else "F16")
