"""The original as a 16-bit GGUF, so that `chat` and `eval` can show it beside the tuned file. It is scratch."""

from pathlib import Path

from tunecast.config.schema import Config
from tunecast.engine.run import Request, Run
from tunecast.engine.step import step
from tunecast.errors import InputError
from tunecast.llamacpp import header as headers
from tunecast.model.base import Base
from tunecast.sources import models
from tunecast.stages.convert import convert
from tunecast.stages.merge import Merge, Merged
from tunecast.stages.rehearse import rehearse
from tunecast.stages.source import Source, find_models
from tunecast.stages.tokenizer import Tokenizer, export_tokenizer
from tunecast.stages.values import File, Rehearsal


def original_gguf(config: Config, tuned: Path) -> Path:
    """It has the tuned file's tokenizer and template, so that both take the same ids."""
    run, found = Run(config, Request()), list[Path]()
    source, rows = find_models(config, run.store, fetch=True), headers.read(tuned).embedding_rows or 0
    if source.prequantized and not config.merge.original:
        raise InputError(f"{source.model.name} is stored in 4 bits. Name its 16-bit release in merge.original.")

    def steps(run: Run) -> None:
        tokenizer = export_tokenizer(run, source)
        rehearsal = rehearse(run, source, tokenizer, None)
        _hand_over(run, convert(run, _without_adapter(run, source, tokenizer, rehearsal, rows), rehearsal), found)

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


@step()
def _hand_over(run: Run, half: File, found: list[Path]) -> None:
    run.need(half.made)
    found.append(half.content.path)
