"""Scores answers by the job's metrics, and compares two models. It is a stage since a user's metric may be costly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecast.checks import paired
from tunecast.checks.exam import Exam
from tunecast.checks.metrics import Metric
from tunecast.checks.scores import RowScore
from tunecast.data.encode import Example
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Made, Stage
from tunecast.outcome import Comparison
from tunecast.store.content import unkeyed
from tunecast.store.hashing import digest
from tunecast.tokenizer.chat import Chat


class Judgement(Facts):
    means: dict[str, dict[str, float]]
    """By model and metric."""
    comparisons: list[Comparison]
    """Of the second model with the first."""


def judge(run: Run, exam: Exam, metrics: Sequence[Metric], sheets: Mapping[str, Sequence[RowScore]]) -> Made[Judgement]:
    answers = digest([[name, [(row.text, row.exact, row.loss) for row in rows]] for name, rows in sheets.items()])
    return run.obtain(Judge(exam, tuple(metrics), f"#{answers}", sheets))


@dataclass(frozen=True)
class Judge(Stage[Judgement]):
    kind = "judge"
    revision = 2
    light = True

    exam: Exam
    metrics: tuple[Metric, ...]
    answers: str
    sheets: Mapping[str, Sequence[RowScore]] = unkeyed()

    def run(self, out: Path, log: Path) -> Judgement:
        examples = self.exam.examples()
        if self.exam.cut:
            decode, limit = Chat.load(self.exam.tokenizer.path).decode, self.exam.max_tokens
            for each in examples:
                each.answer = decode(each.answer_ids[:limit]) if len(each.answer_ids) > limit else each.answer
        scored = {name: self._scores(rows[: len(examples)], examples) for name, rows in self.sheets.items()}
        asked = [metric.name for metric in self.metrics]
        means = {
            name: {metric: sum(values) / len(values) for metric, values in found.items() if values and metric in asked}
            for name, found in scored.items()
        }
        return Judgement(means=means, comparisons=paired.compare_all(*list(scored.values())[:2]))

    def _scores(self, rows: Sequence[RowScore], examples: Sequence[Example]) -> dict[str, list[float]]:
        # Right answers are known without generating, so those after the first that is missing would flatter a model.
        written = next((at for at, row in enumerate(rows) if row.text is None), len(rows))
        answered = [at for at, each in enumerate(examples[: len(rows)]) if each.answer is not None]
        texts = [rows[at].text or "" for at in answered if at < written]
        found = {
            metric.name: [float(bool(rows[at].exact)) for at in answered]
            if metric.name == "exact_match"
            else metric.scores(texts, [examples[at] for at in answered])
            for metric in self.metrics
            if metric.name != paired.LOSS
        }
        # Weighted so that their mean is the loss for each token.
        return found | {paired.LOSS: [row.loss * len(rows) / sum(each.positions for each in rows) for row in rows]}
