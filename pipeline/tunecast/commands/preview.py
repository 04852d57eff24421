"""`tunecast preview`: rows as the model sees them. It needs the tokenizer only, and stores nothing."""

import collections
import math
from collections.abc import Sequence

from tunecast.config.load import ConfigSource, load_config
from tunecast.data.rows import Walk
from tunecast.data.shapes import Columns
from tunecast.errors import InputError
from tunecast.outcome import Sample
from tunecast.results import Preview
from tunecast.sources import tables
from tunecast.stages.source import find_models
from tunecast.stages.tokenizer import ExportTokenizer
from tunecast.store.artifacts import Store

NOT_TRAINED = -100
ROWS_ENCODED = 2000


def preview(source: ConfigSource, overrides: Sequence[str], shown: int | None) -> Preview:
    config, store = load_config(source, overrides), Store()
    settings = config.data
    if not (settings.train or settings.eval):
        raise InputError("There are no rows to show: set data.train.")
    files = tables.resolve(settings.train or settings.eval, "train", store, fetch=True)
    chat, _, _ = ExportTokenizer.of(find_models(config, store, fetch=True), config).prepare()
    walk = Walk(
        chat, Columns.of(settings), config.train.max_length, settings.bad_rows == "stop", config.train.train_on_prompt
    )
    result = Preview(name=config.name)
    most = math.inf if shown is None else max(shown, ROWS_ENCODED)
    held_out = (
        [row.prompt_hash for row in walk.rows(tables.resolve(settings.eval, "test", store, True), most=most)]
        if settings.eval and settings.train
        else []
    )
    result.held_out, asked_later = len(held_out), set(held_out)
    lengths: collections.Counter[int] = collections.Counter()
    for row in walk.rows(files, asked_later, most):
        in_slice = not settings.eval and row.in_slice(settings.holdout)
        result.rows, result.held_out = result.rows + 1, result.held_out + in_slice
        lengths.update(len(sample.ids) for sample in row.encoded.samples)
        for sample in row.encoded.samples if shown is None or result.rows <= shown else ():
            labels = [
                token if trained else NOT_TRAINED for token, trained in zip(sample.ids, sample.trained, strict=True)
            ]
            trained = [sample.text[start:end] for start, end in sample.spans]
            result.samples.append(
                Sample(
                    text=sample.text,
                    trained=trained,
                    spans=sample.spans,
                    row=row.line,
                    file=row.file,
                    ids=sample.ids,
                    labels=labels,
                    held_out=in_slice,
                )
            )
    result.dropped, result.lengths = walk.dropped, dict(sorted(lengths.items()))
    result.warn(*chat.definition.notes, *walk.warnings())
    if max(result.rows, len(held_out)) > most:
        result.warn(
            f"Only the first {most:,} rows were encoded, so the lengths are theirs, and a later row may yet be left "
            "out as too long. `tunecast run CONFIG --until data` checks them all."
        )
    return result
