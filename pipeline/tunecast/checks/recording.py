"""Takes a model's readings in torch, for the reference."""

import contextlib
import gc
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from tunecast import progress
from tunecast.checks.record import ALWAYS_ANSWERED, TOP, Reading, ReferenceRow, greedy_limit, known_start
from tunecast.data.encode import Example
from tunecast.data.packed import Tokens
from tunecast.errors import StageError
from tunecast.model import hardware, loading, scoring
from tunecast.model.base import Base

OWN_ANSWER_TOKENS = 24
T = TypeVar("T")


class NotANumber(StageError):
    """The model gave NaN."""


def _ways(base: Base, shape: Any, device: str) -> list[tuple[str, str]]:
    """Devices and precisions to try, fastest first. On a CPU it is float32, so that the reference adds no noise."""
    on_gpu = []
    if hardware.choose_device("cpu" if device == "cpu" else "auto") == "cuda":
        usual = hardware.choose_precision("auto", "cuda", shape.config.model_type)
        on_gpu = [usual, "fp32"] if usual == "fp16" else [usual]
    parameters = sum(parameter.numel() for parameter in shape.parameters())
    packed = loading.packable(shape) if base.form == "nf4" else 0

    def fits(precision: str) -> bool:
        weights = packed * 0.57 + (parameters - packed) * hardware.DTYPES[precision].itemsize
        return bool(weights * 1.15 < hardware.free_memory("cuda"))

    return [*(("cuda", precision) for precision in on_gpu if fits(precision)), ("cpu", "fp32")]


class Recorder:
    def __init__(self, base: Base, adapter: Path | None, rows: int, device: str, stops: list[int], max_tokens: int):
        self.base, self.adapter, self.rows, self.stops, self.max_tokens = base, adapter, rows, stops, max_tokens
        hardware.reuse_freed_memory()
        self._shape = loading.skeleton(base.weights.path, base.trust_remote_code, whole=bool(base.sight))
        self._ways = _ways(base, self._shape, device)
        self.model: Any = None
        self.adapted: Any = None
        self.by_layer = False

    def record(
        self, examples: list[Example], done: list[ReferenceRow], beside: Sequence[ReferenceRow], seconds: float
    ) -> list[ReferenceRow]:
        """Add to the rows that are `done`, until all have a reading or the time is up."""
        return self._in_the_first_way_that_works(lambda: self._record(examples, done, beside, seconds))

    def read(self, rows: Sequence[ReferenceRow]) -> list[Reading]:
        """This model at another reference's top tokens."""
        return self._in_the_first_way_that_works(lambda: self._read(rows))

    def along(self, examples: Sequence[Example]) -> list[ReferenceRow]:
        """Its readings along a few answers, with nothing generated."""
        return self._in_the_first_way_that_works(lambda: self._along(examples))

    def _along(self, examples: Sequence[Example]) -> list[ReferenceRow]:
        rows = []
        for example, scores in zip(examples, self._scores(examples), strict=True):
            reading = reading_of(scores, top_ids := scores.topk(TOP).indices.tolist(), example)
            rows.append(ReferenceRow(example=example, top_ids=top_ids, trained=reading, base=reading))
        return rows

    def _in_the_first_way_that_works(self, work: Callable[[], T]) -> T:
        for (device, precision), then in itertools.pairwise(self._ways):
            try:
                self._load(device, precision)
                return work()
            except (torch.OutOfMemoryError, NotANumber) as error:
                cause = "gives NaN" if isinstance(error, NotANumber) else "runs out of memory"
                progress.say(f"  The model {cause} on {device} in {precision}. Trying {' in '.join(then)}.")
            self.model = self.adapted = None
            gc.collect()
            torch.cuda.empty_cache()
        self._load(*self._ways[-1])
        return work()

    def _load(self, device: str, precision: str) -> None:
        parameters = sum(parameter.numel() for parameter in self._shape.parameters())
        self.by_layer = device == "cpu" and not self.base.sight and parameters * 5 > hardware.free_memory(device)
        if self.by_layer:
            progress.say("  The model is larger than free memory, so it is read one layer at a time.")
            self.model = loading.load_by_layer(self.base, self.rows)
        else:
            self.model = loading.load(self.base, self.rows, device, hardware.DTYPES[precision]).eval()
        self.adapted = loading.with_adapter(self.model, self.adapter) if self.adapter else None

    def _record(
        self, examples: list[Example], done: list[ReferenceRow], beside: Sequence[ReferenceRow], seconds: float
    ) -> list[ReferenceRow]:
        deadline, rows = time.monotonic() + seconds, list(done)
        examples = self._with_answers(examples[len(done) :])
        lengths = [len(each.prompt_ids) + min(len(each.answer_ids), self.max_tokens) for each in examples]
        for part in scoring.batches(lengths, 2048):
            progress.update("reference", len(rows), len(done) + len(examples))
            rows += self._rows(examples[part], len(rows), beside[len(rows) :])
            if time.monotonic() > deadline:
                break
        return rows

    def _read(self, rows: Sequence[ReferenceRow]) -> list[Reading]:
        readings = []
        for part in scoring.batches([len(row.example.prompt_ids) + len(row.top_ids) for row in rows], 2048):
            scored = zip(rows[part], self._scores([row.example for row in rows[part]]), strict=True)
            readings += [reading_of(scores, row.top_ids, row.example) for row, scores in scored]
        return readings

    def _with_answers(self, examples: list[Example]) -> list[Example]:
        if all(example.answer_ids for example in examples):
            return examples
        if self.by_layer:
            # Generating would read the whole model for each token. The prompt's own end is scored instead.
            halves = [(each.prompt_ids[:-16] or each.prompt_ids[:1], each.prompt_ids) for each in examples]
            return [Example(prompt="", prompt_ids=head, answer_ids=ids[len(head) :]) for head, ids in halves]
        prompts = [example.prompt_ids for example in examples]
        answers = scoring.greedy(self.model, prompts, [OWN_ANSWER_TOKENS] * len(prompts), self.stops)
        return [each.model_copy(update={"answer_ids": answer}) for each, answer in zip(examples, answers, strict=True)]

    def _scores(self, examples: Sequence[Example]) -> Any:
        tokens = [Tokens.of(each.prompt_ids, each.answer_ids[: self.max_tokens]) for each in examples]
        return scoring.log_probabilities(self.model, tokens)

    def _rows(self, examples: list[Example], first: int, beside: Sequence[ReferenceRow]) -> list[ReferenceRow]:
        rows = []
        for index, (example, scores) in enumerate(zip(examples, self._scores(examples), strict=True)):
            top_ids = scores.topk(TOP).indices.tolist()
            trained = reading_of(scores, top_ids, example)
            drift = reading_of(scores, beside[index].top_ids, example) if beside else None
            rows.append(ReferenceRow(example=example, top_ids=top_ids, trained=trained, base=trained, drift=drift))
        self._answer(rows, [row.trained for row in rows], first)
        for row in rows:
            if row.drift:
                row.drift.greedy = row.trained.greedy
        with self.adapted.disable_adapter() if self.adapted else contextlib.nullcontext():
            for row, reading in zip(rows, self._read(rows) if self.adapted else (), strict=False):
                row.base = reading
            shown = rows[: max(0, ALWAYS_ANSWERED - first)] if self.adapted else []
            self._answer(shown, [row.base for row in shown], first)
        return rows

    def _answer(self, rows: Sequence[ReferenceRow], readings: Sequence[Reading], first: int) -> None:
        """Generate from the first token at which the model leaves the row's answer. The scores tell the rest."""
        asked = []
        for index, (row, reading) in enumerate(zip(rows, readings, strict=True), first):
            limit, known = (
                greedy_limit(index, row.example, reading.top, self.max_tokens),
                known_start(row.example, reading.top),
            )
            if limit and (known[-1] in self.stops or len(known) >= limit):
                reading.greedy = known
            elif limit and not self.by_layer:
                asked.append((reading, known, row.example.prompt_ids + known, limit - len(known)))
        written = scoring.greedy(self.model, [each[2] for each in asked], [each[3] for each in asked], self.stops)
        for (reading, known, *_), rest in zip(asked, written, strict=True):
            reading.greedy = known + rest


def reading_of(scores: torch.Tensor, top_ids: list[list[int]], example: Example) -> Reading:
    if scores.isnan().any():
        raise NotANumber("The model gives NaN on a held-out row, so its weights or the adapter's are damaged.")
    picked = scores.gather(1, torch.tensor(top_ids, device=scores.device))
    own = scores.gather(1, torch.tensor(example.answer_ids[: len(scores)], device=scores.device)[:, None])[:, 0]
    return Reading(
        log_probabilities=picked.clamp(min=-80).double().round(decimals=6).tolist(),
        top=scores.argmax(1).tolist(),
        answer=own.clamp(min=-80).double().round(decimals=6).tolist(),
    )
