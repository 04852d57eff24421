"""The original as a 16-bit GGUF, so that `chat` and `eval` can show it beside the tuned file. It is scratch."""

from pathlib import Path

from tunecast.config.schema import Config
from tunecast.engine.run import Request, Run
from tunecast.engine.step import step
from tunecast.errors import InputError
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.eyes import Eyes
from tunecast.model.base import Base
from tunecast.sources import models
from tunecast.stages.convert import convert
from tunecast.stages.merge import Merge, Merged
from tunecast.stages.projector import converted_projector
from tunecast.stages.rehearse import rehearse
from tunecast.stages.source import Source, find_models
from tunecast.stages.tokenizer import Tokenizer, export_tokenizer
from tunecast.stages.values import MODEL, File, Rehearsal


def original_gguf(config: Config, tuned: Path, eyes: Eyes | None) -> tuple[Path, Eyes | None]:
    """It has the tuned file's tokenizer and template, so that both take the same ids."""
    run, found = Run(config, Request()), list[tuple[Path, Eyes | None]]()
    source, rows = find_models(config, run.store, fetch=True), headers.read(tuned).embedding_rows or 0
    if source.prequantized and not config.merge.original:
        raise InputError(f"{source.model.name} is stored in 4 bits. Name its 16-bit release in merge.original.")

    def steps(run: Run) -> None:
        tokenizer = export_tokenizer(run, source)
        rehearsal = rehearse(run, source, tokenizer, None)
        merged = _without_adapter(run, source, tokenizer, rehearsal, rows)
        own = _untuned_eyes(run, source, merged, eyes) if eyes else None
        _hand_over(run, convert(run, merged, rehearsal), own, found)

    run.walk(steps)
    if run.error:
        raise run.error
    return found[-1]


@step("merge")
def _without_adapter(run: Run, source: Source, tokenizer: Tokenizer, rehearsal: Rehearsal, rows: int) -> Merged:
    model = models.find(run.config.merge.original, run.store) if run.config.merge.original else source.model
    base = Base(model.weights(fetch=True), "16bit", trust_remote_code=run.config.trust_remote_code)
    parts = source.model_config, rehearsal.layout, rows, tokenizer.part("tokenizer")
    return Merged(run.obtain(Merge(None, base, *parts, run.config.merge.dtype)))


@step("projector")
def _untuned_eyes(run: Run, source: Source, merged: Merged, eyes: Eyes) -> Eyes:
    return Eyes(converted_projector(run, source, merged, eyes.sight).part(MODEL), eyes.sight)


@step()
def _hand_over(run: Run, half: File, eyes: Eyes | None, found: list[tuple[Path, Eyes | None]]) -> None:
    run.need(half.made)
    found.append((half.content.path, eyes))
