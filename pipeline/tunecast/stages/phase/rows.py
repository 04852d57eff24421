"""Prepares a phase's rows. They are laid out as the first training's are, so the checks can use either."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunecast.config.phases import Phase
from tunecast.config.schema import Config
from tunecast.data import packed
from tunecast.data.columns import BadRow
from tunecast.data.encode import Encoded, encode
from tunecast.data.preferences import Judged, Judging, Preferences
from tunecast.data.questions import UNANSWERED, Questions
from tunecast.data.readers import files as readers
from tunecast.data.rows import Walk
from tunecast.data.shapes import Columns, Conversation, Shapes
from tunecast.engine.stage import Stage
from tunecast.errors import InputError
from tunecast.sources.tables import DataFile
from tunecast.stages.data import HELD_OUT_KEPT, STAND_INS, TEXTS_KEPT, DataFacts, Shuffled
from tunecast.store import files
from tunecast.store.content import UNKNOWN, Content
from tunecast.tokenizer.chat import Chat

ITEMS, JUDGED = "items.jsonl", "judged.jsonl"


def columns_of(config: Config, phase: Phase, sources: tuple[DataFile, ...]) -> Columns:
    """A phase with no mapping of its own takes that of `data`, if its file has those columns."""
    own = Columns(phase.system or config.data.system, phase.prompt, phase.response, phase.text)
    if phase.prompt or phase.text or not (config.data.prompt or config.data.text) or sources[0].file.digest == UNKNOWN:
        return own
    shared = dataclasses.replace(Columns.of(config.data), system=own.system, image=None)
    if phase.method != "sft":
        shared = dataclasses.replace(
            shared, text=None, response=None if phase.method in ("dpo", "orpo") else shared.response
        )
    patterns = Shapes(shared).patterns
    needed = [patterns["prompt"]] if phase.method == "grpo" and patterns else list(patterns.values())

    def fits(names: Any) -> bool:
        return not any(pattern.missing(names) for pattern in needed)

    first = next((cells for _, cells in readers.read(sources[0], fits) if isinstance(cells, dict)), {})
    return shared if fits(first) else own


class PhaseWalk(Walk):
    """Each row's `example` is all that training needs: its ids, and what the method knows of its answer."""

    def __init__(self, chat: Chat, method: str, columns: Columns, judging: Judging, max_length: int, strict: bool):
        super().__init__(chat, Columns(), max_length, strict)
        self.shapes = Questions(columns) if method == "grpo" else Preferences(columns, judging, method == "kto")

    def _encode(self, shaped: Conversation | str) -> Encoded:
        if isinstance(shaped, str):
            raise BadRow("it has no prompt")
        found = encode(self.chat, shaped, self.max_length)
        found.samples, example = found.samples[-1:], found.example
        if not isinstance(shaped, Judged):
            if UNANSWERED in example["answer"]:
                example["answer"] = None
            return dataclasses.replace(found, example=example | {"answer_ids": []})
        example["good"] = shaped.good
        if shaped.rejected:
            other = encode(self.chat, shaped.rejected, self.max_length)
            if other.example["prompt_ids"] != example["prompt_ids"]:
                raise BadRow("the template builds different prompts for chosen and rejected")
            if other.example["answer_ids"] == example["answer_ids"]:
                raise BadRow("chosen and rejected are the same")
            example["rejected_ids"] = other.example["answer_ids"]
            found.samples += other.samples[-1:]
        return found


@dataclass(frozen=True)
class PreparePhase(Stage[DataFacts]):
    """Adds `train/items.jsonl` and `judged.jsonl`, the held-out items. Only good answers are among its samples."""

    kind = "phase-data"
    worker = "model"

    tokenizer: Content
    method: str
    train: tuple[DataFile, ...]
    eval: tuple[DataFile, ...]
    columns: Columns
    judging: Judging
    holdout: float | None
    max_length: int
    strict: bool

    def run(self, out: Path, log: Path) -> DataFacts:
        chat = Chat.load(self.tokenizer.path)
        walk = PhaseWalk(chat, self.method, self.columns, self.judging, self.max_length, self.strict)
        held_out, stand_ins, stops, markers = Shuffled(HELD_OUT_KEPT), Shuffled(STAND_INS), set[int](), set[int]()
        for row in walk.rows(self.eval) if self.eval else ():
            held_out.add(row)
        longest, marks = 0, []
        with (
            packed.writer(out / "train") as append,
            (out / "train" / ITEMS).open("w", encoding="utf-8") as items,
            (out / "texts.jsonl").open("w", encoding="utf-8") as texts,
        ):
            for row in walk.rows(self.train, held_out.prompts()):
                stops |= row.encoded.stops
                if row.in_slice(self.holdout or 0):
                    held_out.add(row)
                    continue
                stand_ins.add(row)
                example, sample = row.encoded.example, row.encoded.samples[0]
                longest = max(longest, *(len(each.ids) for each in row.encoded.samples))
                markers |= {each for each in chat.added.keys() & set(sample.ids) if chat.added[each]["special"]}
                for item in self.items(example):
                    items.write(json.dumps(item) + "\n")
                    marks.append(item.get("good"))
                if example.get("good"):
                    append(sample.ids, sample.trained)
                if stand_ins.count <= TEXTS_KEPT:
                    texts.write(json.dumps(sample.text if example["answer_ids"] else example["prompt"]) + "\n")
        if not marks:
            raise InputError(f"All {held_out.count} row(s) fell in the held-out slice. Add rows, or set holdout: 0.")
        files.write_json(out / "train" / "markers.json", sorted(markers))
        files.write_json(out / "dropped.json", [row.model_dump() for row in walk.dropped])
        examples = [json.loads(line) for line in held_out.lines() or stand_ins.lines()]
        _write_lines(out / JUDGED, [item for each in examples for item in self.items(each)])
        _write_lines(out / "held_out.jsonl", [each | {"answer": None} for each in examples])
        return DataFacts(
            rows=stand_ins.count,
            held_out=held_out.count,
            examples=len(examples),
            example_tokens=sum(len(each["prompt_ids"]) + (len(each["answer_ids"]) or 24) for each in examples)
            // len(examples),
            longest=longest,
            stops=sorted(stops),
            answers=False,
            warnings=walk.warnings() + self._balance(marks),
        )

    def items(self, example: dict[str, Any]) -> list[dict[str, Any]]:
        """For KTO, a pair is a good answer and a bad one."""
        if self.method == "grpo":
            return [{name: value for name, value in example.items() if name != "answer_ids"}]
        asked = {"prompt_ids": example["prompt_ids"], "answer_ids": example["answer_ids"]}
        if self.method != "kto":
            return [asked | {"rejected_ids": example["rejected_ids"]}]
        bad = [asked | {"answer_ids": example["rejected_ids"], "good": False}] if "rejected_ids" in example else []
        return [asked | {"good": example["good"]}, *bad]

    def _balance(self, marks: list[bool | None]) -> list[str]:
        if self.method != "kto":
            return []
        good, label = marks.count(True), self.train[0].label
        if good in (0, len(marks)):
            advice = "For good answers alone, use the method sft." if good else "Add good answers."
            raise InputError(
                f"All answers in {label} are marked {'good' if good else 'bad'}, and KTO needs both kinds. {advice}"
            )
        uneven = f"{good:,} of the {len(marks):,} answers in {label} are marked good, so the rarer kind weighs more."
        return [uneven] * (not 0.25 <= good / len(marks) <= 0.75)


def _write_lines(path: Path, values: list[Any]) -> None:
    path.write_text("".join(json.dumps(each) + "\n" for each in values), encoding="utf-8")
