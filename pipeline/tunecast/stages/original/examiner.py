"""Has a torch model sit the exam, within a time budget."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import transformers

from tunecast import progress
from tunecast.checks import exam as exams
from tunecast.checks import general
from tunecast.checks.exam import GENERAL_LISTED, GENERAL_TOKENS, Exam, Sheet
from tunecast.checks.record import TOP, Reading, ReferenceRow, known_start
from tunecast.checks.recording import Recorder, reading_of
from tunecast.data.encode import Example
from tunecast.data.packed import Tokens
from tunecast.model import scoring
from tunecast.model.base import Base
from tunecast.tokenizer.chat import Chat


class OutOfTime(Exception):
    """The budget is spent."""


class Examiner(Recorder):
    def __init__(self, base: Base, adapter: Path | None, rows: int, device: str, exam: Exam):
        super().__init__(base, adapter, rows, device, list(exam.stops), exam.max_tokens)
        self.exam, self.chat = exam, Chat.load(exam.tokenizer.path)
        self.out_of_time = False

    def sit(self, seconds: float, as_original: bool) -> tuple[Sheet, list[ReferenceRow]]:
        """The sheet, and the readings on the general prompts that it was held against."""
        return self._in_the_first_way_that_works(lambda: self._sit(seconds, as_original))

    def _sit(self, seconds: float, as_original: bool) -> tuple[Sheet, list[ReferenceRow]]:
        """What matters most comes first, since time may run out anywhere."""
        examples, standard = self.exam.examples(), self.exam.general_rows()
        readings: list[Reading] = []
        others: list[Reading] = []
        with self._for(seconds):
            for part in scoring.batches([len(each.prompt_ids) + len(each.answer_ids) for each in examples], 2048):
                progress.update("scoring", len(readings), len(examples))
                for each, found in zip(examples[part], self._scores(examples[part]), strict=True):
                    readings.append(reading_of(found, found.topk(1).indices.tolist(), each))
            progress.close_bars()
            self._write(examples, readings)
            if as_original or standard:
                standard, others = self._general(standard)
                prompts = exams.shown(standard)
                written = scoring.greedy(self.model, prompts, [GENERAL_TOKENS] * len(prompts), self.stops)
                for reading, answer in zip(others, written, strict=False):
                    reading.greedy = answer
        rows = [self.exam.mark(self.chat, each, reading) for each, reading in zip(examples, readings, strict=False)]
        return Sheet(rows=rows, general=self.exam.mark_general(self.chat, standard[: len(others)], others)), standard

    def _general(self, standard: list[ReferenceRow]) -> tuple[list[ReferenceRow], list[Reading]]:
        examples = [row.example for row in standard] or general.examples(self.chat)
        tokens = [Tokens.of(each.prompt_ids, each.answer_ids) for each in examples]
        own = []
        for at, found in enumerate(scoring.log_probabilities(self.model, tokens)):
            top_ids = standard[at].top_ids if standard else found.topk(TOP).indices.tolist()
            floor = found.topk(min(GENERAL_LISTED, found.shape[1])).values[:, -1:]
            reading = reading_of(found.maximum(floor), top_ids, examples[at])
            own.append(ReferenceRow(example=examples[at], top_ids=top_ids, trained=reading, base=reading))
        return standard or own, [row.trained for row in own]

    def _write(self, examples: Sequence[Example], readings: Sequence[Reading]) -> None:
        """Generate from the first token at which the model leaves the row's answer."""
        asked = []
        for index, (example, reading) in enumerate(zip(examples, readings, strict=True)):
            known, room = known_start(example, reading.top), self.exam.room(example)
            if known[-1] in self.stops or len(known) >= room:
                reading.greedy = known
            elif reading.top != example.answer_ids and self.exam.must_write(index, example, self.chat.decode(known)):
                asked.append((reading, known, example.prompt_ids + known, room - len(known)))
        for part in scoring.batches([len(prompt) + room for _, _, prompt, room in asked], 4096):
            progress.update("answering", part.start, len(asked))
            prompts, rooms = [each[2] for each in asked[part]], [each[3] for each in asked[part]]
            written = scoring.greedy(self.model, prompts, rooms, self.stops)
            for (reading, known, *_), rest in zip(asked[part], written, strict=True):
                reading.greedy = known + rest

    @contextlib.contextmanager
    def _for(self, seconds: float) -> Iterator[None]:
        """Looks at the clock before every layer, as one pass of a model that is read from disk can take an hour."""
        deadline = time.monotonic() + seconds

        def look(*_: object) -> None:
            if time.monotonic() > deadline:
                self.out_of_time = True
                raise OutOfTime

        for module in self.model.modules():
            if isinstance(
                module, transformers.modeling_layers.GradientCheckpointingLayer | transformers.PreTrainedModel
            ):
                module.register_forward_pre_hook(look)
        with contextlib.suppress(OutOfTime):
            yield
