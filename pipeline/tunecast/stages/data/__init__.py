"""Prepares the rows: token ids and labels for training, and held-out examples for the checks."""

import collections
import dataclasses
import heapq
import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from tunecast.config.sections import MAX_SAMPLES
from tunecast.data import packed, pictures
from tunecast.data.rows import Row, Walk
from tunecast.data.shapes import Columns, Shapes
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Made, Stage
from tunecast.engine.step import step
from tunecast.errors import InputError
from tunecast.sources.tables import DataFile
from tunecast.stages import recorded
from tunecast.stages.source import Source
from tunecast.stages.tokenizer import Tokenizer
from tunecast.store import files
from tunecast.store.content import UNKNOWN, Content
from tunecast.store.hashing import digest
from tunecast.tokenizer.chat import Chat
from tunecast.vision.album import Album
from tunecast.vision.sight import Sight

HELD_OUT_KEPT = 2 * MAX_SAMPLES
TEXTS_KEPT = 20_000
STAND_INS = 64
IMAGES = "images"
CURVE_ROWS = 64
"""The rows that training takes its held-out loss on."""


class DataFacts(Facts):
    training_rows: int = Field(alias="rows")
    held_out: int
    examples: int
    """The lines of `held_out.jsonl`: training rows, when none is held out."""
    example_tokens: int
    """The mean length of one."""
    longest: int
    stops: list[int]
    images: bool = False
    answers: bool = True
    """Whether its rows' answers are the ones to write, which those of preferences and rewards are not."""


Data = Made[DataFacts]


@step("data", when=lambda config: config.data.train or config.data.eval)
def prepare_data(run: Run, source: Source, tokenizer: Tokenizer) -> Data | None:
    """None for an adapter that comes with no rows."""
    if (record := source.recorded) and "data" in record.artifacts:
        place, day = recorded.dataset_place(record.config), record.created[:10]
        run.tell(f"The dataset is not here, so the rows that {record.name} read from {place} on {day} are used.")
        return run.adopt(PrepareData, record.artifacts["data"])
    settings, columns, images = run.config.data, Columns.of(run.config.data), None
    if source.sees or settings.image:
        here = [each for each in (*source.train, *source.eval) if each.file.digest != UNKNOWN]
        images = pictures.survey(here, Shapes(columns))
    if images and (run.config.gate or run.config.export.lora or run.config.phases):
        raise InputError("A gate, export.lora and phases take no images. Take them out of the config.")
    return run.obtain(
        PrepareData(
            tokenizer=tokenizer.part("tokenizer"),
            train=source.train or source.eval,
            eval=source.eval,
            columns=columns,
            holdout=None if source.eval else settings.holdout,
            max_length=run.config.train.max_length,
            strict=settings.bad_rows == "stop",
            train_on_prompt=run.config.train.train_on_prompt,
            images=images,
            sight=source.sight(run.config, tokenizer.path / "tokenizer", Path()) if images else None,
        )
    )


def sight_of(run: Run, source: Source, tokenizer: Path, data: Data | None) -> Sight | None:
    return source.sight(run.config, tokenizer, data.path / IMAGES) if data and data.facts.images else None


class Shuffled:
    """The first rows of a seeded shuffle, without holding the others. A row's place depends on its content alone."""

    def __init__(self, size: int) -> None:
        self._size, self._heap = size, list[tuple[int, int, str, str]]()
        self.count = 0

    def add(self, row: Row) -> None:
        self.count += 1
        place = -int(digest([row.prompt_hash, row.encoded.example.get("answer")]), 16)
        if len(self._heap) < self._size or place > self._heap[0][0]:
            push = heapq.heappush if len(self._heap) < self._size else heapq.heappushpop
            push(self._heap, (place, -self.count, json.dumps(row.encoded.example), row.prompt_hash))

    def lines(self) -> list[str]:
        return [entry[2] + "\n" for entry in sorted(self._heap, reverse=True)]

    def prompts(self) -> set[str]:
        return {entry[3] for entry in self._heap}


@dataclass(frozen=True)
class PrepareData(Stage[DataFacts]):
    """Makes `train/` and `held_out.jsonl`, hashed apart, and `texts.jsonl` for the rehearsal and calibration."""

    kind = "data"
    worker = "model"

    tokenizer: Content
    train: tuple[DataFile, ...]
    eval: tuple[DataFile, ...]
    columns: Columns
    holdout: float | None
    max_length: int
    strict: bool
    train_on_prompt: bool = False
    images: str | None = None
    """A hash of those that the rows name."""
    sight: Sight | None = None

    def run(self, out: Path, log: Path) -> DataFacts:
        sight = self.sight and dataclasses.replace(self.sight, album=Album(out / IMAGES))
        chat = sight.chat if sight else Chat.load(self.tokenizer.path)
        walk = Walk(
            chat, self.columns, self.max_length, self.strict, self.train_on_prompt, sight.album if sight else None
        )
        held_out, stand_ins = Shuffled(HELD_OUT_KEPT), Shuffled(STAND_INS)
        stops: set[int] = set()
        for row in walk.rows(self.eval) if self.eval else ():
            held_out.add(row)
            stops |= row.encoded.stops
        asked_later = held_out.prompts() if self.train != self.eval else set()
        markers: set[int] = set()
        lengths: collections.Counter[int] = collections.Counter()
        with packed.writer(out / "train") as append, (out / "texts.jsonl").open("w", encoding="utf-8") as texts:
            for row in walk.rows(self.train, asked_later):
                stops |= row.encoded.stops
                if row.in_slice(self.holdout or 0):
                    held_out.add(row)
                    continue
                stand_ins.add(row)
                for sample in row.encoded.samples:
                    append(sample.ids, sample.trained)
                    markers |= chat.added.keys() & set(sample.ids)
                    lengths[len(sample.ids)] += 1
                    if stand_ins.count <= TEXTS_KEPT:
                        texts.write(json.dumps(sample.text) + "\n")
        if not lengths:
            raise InputError(
                f"All {held_out.count} row(s) fell in the held-out slice. Add rows, or set data.holdout=0."
            )
        files.write_json(
            out / "train" / "markers.json", sorted(each for each in markers if chat.added[each]["special"])
        )
        warnings = walk.warnings()
        lines = held_out.lines()
        if not lines:
            warnings.append("No row is held out, so the checks use training rows and give no exact match.")
            lines = [json.dumps({**json.loads(line), "answer": None}) + "\n" for line in stand_ins.lines()]
        (out / "held_out.jsonl").write_text("".join(lines), encoding="utf-8")
        files.write_json(out / "dropped.json", [row.model_dump() for row in walk.dropped])
        examples = [json.loads(line) for line in lines[:200]]
        return DataFacts(
            rows=stand_ins.count,
            held_out=held_out.count,
            examples=len(lines),
            example_tokens=sum(len(each["prompt_ids"]) + len(each["answer_ids"]) for each in examples) // len(examples),
            longest=max(lengths),
            stops=sorted(stops),
            images=(out / IMAGES).exists(),
            warnings=warnings,
        )
