"""`tunecast preview`: rows as the model sees them. It needs the tokenizer only, and stores nothing."""

import collections
import math
from collections.abc import Sequence

from tunecast.config.load import ConfigSource, load_config
from tunecast.config.schema import Config
from tunecast.data import pictures
from tunecast.data.rows import Walk
from tunecast.data.shapes import Columns, Shapes
from tunecast.errors import InputError
from tunecast.outcome import Sample
from tunecast.results import Preview
from tunecast.sources import tables
from tunecast.sources.tables import DataFile
from tunecast.stages.source import find_models
from tunecast.stages.tokenizer import ExportTokenizer
from tunecast.store.artifacts import Store
from tunecast.store.files import temporary
from tunecast.tokenizer.chat import Chat
from tunecast.vision.sight import Sight

NOT_TRAINED = -100
ROWS_ENCODED = 2000


def preview(source: ConfigSource, overrides: Sequence[str], shown: int | None) -> Preview:
    config, store = load_config(source, overrides), Store()
    settings = config.data
    if not (settings.train or settings.eval):
        raise InputError("There are no rows to show: set data.train.")
    files = tables.resolve(settings.train or settings.eval, "train", store, fetch=True)
    models = find_models(config, store, fetch=True)
    stage = ExportTokenizer.of(models, config)
    if not ((models.sees or settings.image) and pictures.survey(files, Shapes(Columns.of(settings)))):
        return _walk(config, files, stage.prepare()[0], None, shown)
    with temporary() as folder:
        stage.run(folder, folder / "log")
        sight = models.sight(config, folder / "tokenizer", folder / "images")
        return _walk(config, files, sight.chat, sight, shown)


def _walk(config: Config, files: Sequence[DataFile], chat: Chat, sight: Sight | None, shown: int | None) -> Preview:
    settings, store, result = config.data, Store(), Preview(name=config.name)
    strict, album = settings.bad_rows == "stop", sight.album if sight else None
    walk = Walk(chat, Columns.of(settings), config.train.max_length, strict, config.train.train_on_prompt, album)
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
                    ids=sight.plain(sample.ids) if sight else sample.ids,
                    images=album.thumbnails(sample.text) if album else [],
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
