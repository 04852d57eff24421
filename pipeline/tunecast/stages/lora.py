"""Converts the adapter alone to a GGUF LoRA, for `llama-server --lora`."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tunecast.engine.stage import Facts, Stage
from tunecast.errors import InputError
from tunecast.llamacpp import converter
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.toolchain import Converter
from tunecast.model import config_files
from tunecast.model.base import Layout, canonical
from tunecast.stages.convert import MODEL
from tunecast.store.content import Content
from tunecast.store.hashing import sha256

NOT_PLAIN = "A GGUF LoRA holds plain LoRA factors only, so no DoRA, new tokens, saved modules or experts"


@dataclass(frozen=True)
class ConvertLora(Stage):
    kind = "lora"
    worker = "merge"

    adapter: Content
    layout: Content
    model_config: Content
    rows: int
    converter: Converter

    def run(self, out: Path, log: Path) -> Facts:
        from safetensors.torch import save_file

        from tunecast.model.adapter import Adapter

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
        return {"sha256": sha256(out / MODEL)}
