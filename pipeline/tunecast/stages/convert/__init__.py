"""Converts the merged folder to a 16-bit GGUF with llama.cpp's converter, and the vocabulary that was proven."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from tunecast.engine.run import Run
from tunecast.engine.stage import SPENT, Keep, Stage
from tunecast.engine.step import step
from tunecast.llamacpp import converter
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.toolchain import Converter
from tunecast.stages.merge import HalfFacts, Merged
from tunecast.stages.values import MODEL, File, Link, Rehearsal
from tunecast.store.content import Content, unkeyed


@step("convert")
def convert(run: Run, merged: Merged, rehearsal: Rehearsal, projector: File | None = None) -> File:
    spend = run.config.export.free_scratch and not run.config.export.merged
    half = dataclasses.replace(converted(run, merged, rehearsal, spend), eyes=projector.eyes if projector else None)
    _free(run, half.chain[:-1])
    return half


def converted(run: Run, merged: Merged, rehearsal: Rehearsal, spend: bool = False) -> File:
    made = run.obtain(Convert(merged.made.part(), rehearsal.header, merged.made.facts.type, run.tools.converter, spend))
    return File((Link("merge", merged.made, None),), moved=merged.moved).then("convert", made, made.facts.type)


@step()
def free_scratch(run: Run, half: File) -> None:
    _free(run, half.chain)


def _free(run: Run, spent: tuple[Link, ...]) -> None:
    for link in spent if run.config.export.free_scratch else ():
        if link.quant or not run.config.export.merged:
            run.store.free(link.made)


@dataclass(frozen=True)
class Convert(Stage[HalfFacts]):
    kind = "convert"
    keep = Keep.SCRATCH

    merged: Content
    vocabulary: Content
    type: str
    converter: Converter
    spend: bool = unkeyed(default=False)

    def spends(self) -> Content | None:
        return self.merged if self.spend else None

    def run(self, out: Path, log: Path) -> HalfFacts:
        vocabulary, ours = headers.read(self.vocabulary.path), out / SPENT / self.merged.path.name
        folder = ours if ours.exists() else self.merged.path
        converter.convert(self.converter, folder, vocabulary, out / MODEL, self.type.lower(), log, folder == ours)
        return HalfFacts(type=self.type)
