"""What a fit learns from: some training rows and general text, with what the trained model predicts along them."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from tunecast.checks.record import Reference
from tunecast.data.encode import Example
from tunecast.data.packed import Packed, Tokens
from tunecast.engine.stage import Facts, Stage
from tunecast.model.base import Base
from tunecast.store import files
from tunecast.store.content import Content, unkeyed
from tunecast.tokenizer.chat import Chat

STEPS, STEP_TOKENS, MOST_EPOCHS = 64, 448, 3
GENERAL_TOKENS = 128
"""In each step, about."""
MOMENT_TOKENS = 12_000
"""The layers' inputs are measured on up to this many."""
SCORED_TOKENS = 128
"""Of one row. The rest of a longer answer is left out."""
TRIAL_ROWS, TRIAL_TOKENS = 128, 6000
FEWEST_ROWS = 16
TOP = 64
PASSAGES = Path(__file__).with_name("passages.txt")
LESSON, TRIAL = "lesson.safetensors", "reference.json"


@dataclass(frozen=True)
class Syllabus:
    steps: list[list[Tokens]]
    trial: list[Tokens]
    """Rows that the fit never sees, on which it must win."""

    @classmethod
    def of(cls, samples: Path) -> "Syllabus":
        import numpy

        packed = Packed(samples)
        # RandomState's stream is frozen across numpy versions.
        order = numpy.random.RandomState(0).permutation(len(packed))[: STEPS * STEP_TOKENS // 4]
        rows = list({tuple(row.ids): row for row in (_cut(packed[at]) for at in order)}.values())
        if len(rows) < FEWEST_ROWS:
            return cls([], [])
        mean = sum(len(row.ids) for row in rows) / len(rows)
        spare = min(TRIAL_ROWS, max(8, int(TRIAL_TOKENS / mean)), len(rows) // 4)
        batch, taught = max(1, round(STEP_TOKENS / mean)), rows[spare:] * MOST_EPOCHS
        return cls([taught[at : at + batch] for at in range(0, len(taught), batch)][:STEPS], rows[:spare])

    @property
    def tokens(self) -> int:
        return sum(len(row.ids) for step in self.steps for row in step) + len(self.steps) * GENERAL_TOKENS


def _cut(row: Tokens) -> Tokens:
    trained = [at for at, flag in enumerate(row.trained) if flag][:SCORED_TOKENS]
    return Tokens(row.ids[: trained[-1] + 1], row.trained[: trained[-1] + 1])


def _example(row: Tokens) -> Example:
    start = max(at for at, flag in enumerate(row.trained) if not flag) + 1
    return Example(prompt="", prompt_ids=row.ids[:start], answer_ids=row.ids[start:])


def general_rows(chat: Chat) -> list[Tokens]:
    """Model-written exchanges, other than those that `general_kl` is measured on."""
    found = []
    for passage in PASSAGES.read_text(encoding="utf-8").strip().split("\n\n"):
        asked, _, answer = passage.partition("\n")
        prompt = chat.turns.render([{"role": "user", "content": asked}], prompt=True)
        found.append(Tokens.of(chat.encode(prompt), chat.encode_continuation(answer)))
    return found


@dataclass(frozen=True)
class Lesson:
    rows: list[Tokens]
    steps: list[tuple[list[int], list[int]]]
    """Each step's rows of the task, and its general ones."""

    @classmethod
    def load(cls, folder: Path) -> "Lesson":
        stored = files.read_json(folder / "lesson.json")
        return cls([Tokens(*row) for row in stored["rows"]], stored["steps"])


@dataclass(frozen=True)
class Teach(Stage[Facts]):
    """Makes the lesson, which every type shares, and a reference for the trial."""

    kind = "lesson"
    worker = "model"

    base: Base
    adapter: Content | None
    rows: int
    tokenizer: Content
    samples: Content
    stops: tuple[int, ...]
    device: str = unkeyed()

    def lesson(self, syllabus: Syllabus) -> Lesson:
        rows = general_rows(Chat.load(self.tokenizer.path))
        general, steps, places = len(rows), [], dict[tuple[int, ...], int]()
        each = math.ceil(GENERAL_TOKENS * general / sum(len(row.ids) for row in rows))
        for number, step in enumerate(syllabus.steps):
            for row in step:
                if places.setdefault(tuple(row.ids), len(rows)) == len(rows):
                    rows.append(row)
            steps.append(
                ([places[tuple(row.ids)] for row in step], [(number * each + at) % general for at in range(each)])
            )
        return Lesson(rows, steps)

    def run(self, out: Path, log: Path) -> Facts:
        from safetensors.torch import save_file

        from tunecast.stages.fit.teacher import Teacher

        syllabus = Syllabus.of(self.samples.path)
        teacher = Teacher(
            self.base,
            self.adapter.path if self.adapter else None,
            self.rows,
            self.device,
            list(self.stops),
            SCORED_TOKENS,
        )
        lesson = self.lesson(syllabus)
        predicted, trial = teacher.teach(lesson.rows, list(map(_example, syllabus.trial)), TOP)
        save_file(predicted, out / LESSON)
        files.write_json(out / "lesson.json", dataclasses.asdict(lesson))
        (out / TRIAL).write_text(Reference(probes={}, stops=list(self.stops), rows=trial).model_dump_json(), "utf-8")
        return Facts()
