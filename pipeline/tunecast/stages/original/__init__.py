"""Scores the model as its makers published it. No adapter is in its key, so trainings on one base share it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from tunecast.checks import metrics
from tunecast.checks.exam import GENERAL, SHEET, Exam, Sheet
from tunecast.checks.metrics import Metric
from tunecast.checks.record import Reference
from tunecast.config.schema import Config
from tunecast.data.encode import read_examples
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Made, Stage
from tunecast.engine.step import step
from tunecast.model.base import Base
from tunecast.stages.data import Data
from tunecast.stages.merge import original_base
from tunecast.stages.reference import Recorded, stop_tokens
from tunecast.stages.values import Tuned
from tunecast.store.content import Content, unkeyed
from tunecast.tokenizer.chat import Chat

ROWS_TO_CHOOSE_BY = 200
ROWS_TO_TRY = 3


class ExamFacts(Facts):
    out_of_time: bool
    by_layer: bool


@dataclass(frozen=True)
class Original:
    exam: Exam
    metrics: tuple[Metric, ...]
    base: Base | None = None
    made: Made[ExamFacts] | None = None
    absent: str = ""
    """Why it has not been scored, or not in full."""

    @property
    def sheet(self) -> Sheet:
        return Sheet.load(self.made.path) if self.made else Sheet()


def named_metrics(config: Config) -> list[Metric]:
    """The gate's is among them, so that it shows from the first run on."""
    named = [Metric.of(each.name, each.path) for each in config.metrics]
    script, _, name = config.gate.metric.rpartition(":") if config.gate else ("", "", "loss")
    gated = Metric.of(f"{Path(script).name}:{name}", script) if script else Metric(name)
    same = [each for each in named if (each.script, each.name.rpartition(":")[2]) == (gated.script, name)]
    return named + [gated] * (gated.name != "loss" and not same)


@step()
def try_metrics(run: Run, data: Data | None) -> None:
    """On a few right answers, so that a mistake in a user's metric shows before training."""
    for metric in named_metrics(run.config):
        if metric.script and data:
            rows = [
                each for each in read_examples(data.path / "held_out.jsonl", ROWS_TO_TRY) if each.answer is not None
            ]
            metric.scores([each.answer or "" for each in rows], rows)


@step("original", trails=True)
def score_original(run: Run, tuned: Tuned, data: Data | None, reference: Recorded) -> Original:
    exam, chosen = _set_exam(run, tuned, data, reference)
    if not tuned.adapter:
        return Original(exam, chosen, absent='nothing was trained here, and "as trained" is the model as it came')
    if not run.config.verify.original_minutes:
        return Original(exam, chosen, absent="verify.original_minutes is 0")
    if tuned.source.prequantized and not run.config.merge.original:
        return Original(exam, chosen, absent="the base is stored in 4 bits. Name its 16-bit release in merge.original")
    made = sit(run, tuned, base := original_base(run, tuned), None, exam, as_original=True)
    if Sheet.load(made.path).general:
        exam = dataclasses.replace(exam, general=made.part(GENERAL))
    late = "verify.original_minutes ran out. Raise that, or use --redo original on a faster machine"
    return Original(exam, chosen, base, made, late * made.facts.out_of_time)


def _set_exam(run: Run, tuned: Tuned, data: Data | None, reference: Recorded) -> tuple[Exam, tuple[Metric, ...]]:
    held_out = data.part("held_out.jsonl") if data and data.facts.held_out and data.facts.answers else None
    examples = read_examples(held_out.path, ROWS_TO_CHOOSE_BY) if held_out else []
    suited = [] if run.config.metrics else [Metric(name) for name in metrics.suited_to(examples)]
    chosen = tuple(dict.fromkeys([*suited, *named_metrics(run.config)]))
    reading = {metric.name for metric in chosen} - {"exact_match", "loss"}
    if any(metric.name != "loss" for metric in chosen) and not any(each.answer for each in examples):
        run.result.warn("The metrics need held-out rows with answers, and there are none. Set data.eval.")
        chosen, reading = (), set()
    exam = Exam(
        tokenizer=tuned.tokenizer,
        held_out=held_out,
        samples=reference.samples if held_out else 0,
        stops=reference.stage.stops,
        max_tokens=run.config.verify.max_tokens,
        in_full=bool(reading),
        cut=reading == {"chrf"},
    )
    return exam, chosen


def sit(
    run: Run, tuned: Tuned, base: Base, adapter: Content | None, exam: Exam, as_original: bool = False
) -> Made[ExamFacts]:
    minutes = run.config.verify.original_minutes if as_original else run.config.verify.reference_minutes
    kind = ScoreOriginal if as_original else ScoreModel
    return run.obtain(kind(base, adapter, tuned.embedding_rows, exam, minutes, run.config.train.device))


@dataclass(frozen=True)
class ScoreModel(Stage[ExamFacts]):
    """Makes `sheet.json`."""

    kind = "exam"
    worker = "model"

    base: Base
    adapter: Content | None
    rows: int
    exam: Exam
    minutes: float
    device: str = unkeyed()

    def run(self, out: Path, log: Path) -> ExamFacts:
        from tunecast.stages.original.examiner import Examiner

        stops = stop_tokens(Chat.load(self.exam.tokenizer.path), self.exam.stops)
        exam = dataclasses.replace(self.exam, stops=tuple(stops))
        examiner = Examiner(self.base, self.adapter.path if self.adapter else None, self.rows, self.device, exam)
        sheet, general = examiner.sit(self.minutes * 60, as_original=self.kind == ScoreOriginal.kind)
        (out / SHEET).write_text(sheet.model_dump_json(), encoding="utf-8")
        if general and not self.exam.general:
            (out / GENERAL).write_text(Reference(probes={}, stops=stops, rows=general).model_dump_json(), "utf-8")
        return ExamFacts(out_of_time=examiner.out_of_time, by_layer=examiner.by_layer)


@dataclass(frozen=True)
class ScoreOriginal(ScoreModel):
    """Makes `general.json` too, which the others' forgetting is measured from."""

    kind = "original"
