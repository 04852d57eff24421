"""Merges the adapter into its base, as a 16-bit Hugging Face folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tunecast import progress
from tunecast.engine.stage import Facts, Stage
from tunecast.model import config_files
from tunecast.model.base import Base, Layout
from tunecast.store import files
from tunecast.store.content import Content
from tunecast.tokenizer.chat import Chat


@dataclass(frozen=True)
class Merge(Stage):
    kind = "merge"
    scratch = True
    libraries = ("torch",)
    worker = "merge"

    adapter: Content | None
    base: Base
    model_config: Content
    layout: Content
    rows: int
    tokenizer: Content
    dtype: str

    def run(self, out: Path, log: Path) -> Facts:
        import torch

        from tunecast.model import hardware, merging

        hardware.reuse_freed_memory(any_size=True)
        layout = Layout.model_validate_json(self.layout.path.read_bytes())
        source = self.model_config.path
        # fp16 keeps three more bits of the adapter's change than bf16. Gemma 3's activations do not fit in it.
        wide = str(config_files.pinned(source, self.rows, "").get("model_type")).startswith("gemma3")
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
        config_files.write(out, config, source, Chat.load(self.tokenizer.path).end_of_turn_id)
        for file in [
            *files.listing(self.tokenizer.path).values(),
            *(source.glob("*.py") if "auto_map" in config else ()),
        ]:
            shutil.copyfile(file, out / file.name)
        return {"type": "BF16" if dtype == "bfloat16" else "F16"}
