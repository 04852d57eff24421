"""Converts the merged folder to a 16-bit GGUF with llama.cpp's converter, and the vocabulary that was proven."""

from dataclasses import dataclass
from pathlib import Path

from tunecast.engine.stage import Facts, Stage
from tunecast.llamacpp import converter
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.toolchain import Converter
from tunecast.store.content import Content

MODEL = "model.gguf"


@dataclass(frozen=True)
class Convert(Stage):
    kind = "convert"
    scratch = True

    merged: Content
    vocabulary: Content
    type: str
    converter: Converter

    def run(self, out: Path, log: Path) -> Facts:
        vocabulary = headers.read(self.vocabulary.path)
        converter.convert(self.converter, self.merged.path, vocabulary, out / MODEL, self.type.lower(), log)
        return {"type": self.type}
