"""Did tuning help? Holds the model as trained against the original, row by row."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from tunecast.checks import general, paired, scores
from tunecast.checks.exam import Sheet
from tunecast.checks.scores import RowScore
from tunecast.engine.run import Run
from tunecast.engine.step import step
from tunecast.errors import CheckError
from tunecast.outcome import Answers, Comparison, Confusion, Figures, Outcome
from tunecast.report import verdict
from tunecast.stages.data import CURVE_ROWS, Data
from tunecast.stages.judge import judge
from tunecast.stages.original import Original, sit
from tunecast.stages.reference import Recorded, Summary, add_answers
from tunecast.stages.rounding import cost_of_nf4
from tunecast.stages.values import Tuned
from tunecast.store import records

CONFUSIONS_KEPT = 10
OVERFIT_RISE = 0.05
"""In nats, and as a share of the lowest held-out loss: it must rise by both."""


@dataclass(frozen=True)
class Judged:
    original: Original
    trained: list[RowScore]
    on_original: Figures | None
    """The same adapter on the original weights, where that was measured."""


@step("tuning", trails=True)
def judge_tuning(run: Run, tuned: Tuned, data: Data | None, reference: Recorded, original: Original) -> Judged:
    result, exam, summary = run.result, original.exam, Summary.of(reference.made)
    sheets = {"original": original.sheet, "trained": Sheet(rows=summary.trained), "base": Sheet(rows=summary.base)}
    if exam.in_full:
        sheets["trained"] = Sheet.load(sit(run, tuned, tuned.base, tuned.adapter, exam).path)
        same = original.made if tuned.base == original.base else None
        sheets["base"] = Sheet.load(
            (same or sit(run, tuned, tuned.base, None, dataclasses.replace(exam, general=None))).path
        )
    elif exam.general:
        sheets["trained"].general = Sheet.load(
            sit(run, tuned, tuned.base, tuned.adapter, exam.without_rows()).path
        ).general
    if not tuned.adapter:
        del sheets["base"]
    judged = judge(run, exam, original.metrics, {name: sheet.rows for name, sheet in sheets.items()})
    result.comparisons = judged.facts.comparisons
    result.tuning = paired.tuning(result.comparisons, [metric.name for metric in original.metrics])

    if original.made:
        result.models = {"original": figures_alone(original.sheet.rows), **result.models}
    if sheets["trained"].general:
        result.general_answers = [
            Answers(prompt=text, expected=None, answers={}) for text, _ in general.EXCHANGES[: general.SHOWN]
        ]
    for name in result.models.keys() & sheets.keys():
        result.models[name].metrics = judged.facts.means[name]
    for name, sheet in sheets.items():
        show(result, name, sheet)
    result.models["trained"].general_kl = sheets["trained"].general_kl
    if "exact_match" in judged.facts.means["trained"]:
        result.confusions = _confusions(summary, sheets["trained"].rows[: exam.samples])

    on_original, gains = _on_original_weights(run, tuned, data, original, sheets["trained"].rows)
    why_not = original.absent if exam.held_out or not tuned.adapter else "no rows are held out. Set data.eval"
    statement = verdict.on_tuning(
        result, why_not, _overfit_from(result) if exam.held_out and not run.config.train.keep_best else None
    )
    statement.advice += verdict.on_original_weights(gains) * (run.config.merge.onto == "trained")
    statement.advice += _caveats(run, data, exam.samples) * (result.tuning == "helped")
    result.verdict = [statement]
    if tuned.record:
        made = {"tuning": judged, "original": original.made}
        records.save_run(run.store, tuned.record, {role: each.manifest.id for role, each in made.items() if each})
    if not (run.reaches("verify") or run.config.phases):
        require_helped(run)
    return Judged(original, sheets["trained"].rows, on_original)


def require_helped(run: Run) -> None:
    if "helped" in run.config.verify.require and run.result.tuning != "helped":
        refuse(run, "helped", run.result.verdict[0].text)


def refuse(run: Run, asked: str, found: str) -> NoReturn:
    run.result.add("verify.require", found, "")
    raise CheckError(f"verify.require asks for {asked}, and nothing was published. {found}")


def figures_alone(rows: Sequence[RowScore]) -> Figures:
    """For a model that was not read at the trained model's top tokens."""
    return scores.figures(rows).model_copy(update=dict.fromkeys(("kl", "kl_interval", "top1"))) if rows else Figures()


def show(result: Outcome, name: str, sheet: Sheet) -> None:
    add_answers(result.answers, name, sheet.rows)
    add_answers(result.general_answers, name, sheet.general)


def _on_original_weights(
    run: Run, tuned: Tuned, data: Data | None, original: Original, trained: Sequence[RowScore]
) -> tuple[Figures | None, list[Comparison]]:
    """Measured only where it may be the better file, or is the one that was asked for."""
    if not (original.base and data and original.exam.held_out) or original.base == tuned.base:
        return None, []
    if run.config.merge.onto == "trained" and run.result.tuning in ("helped", "unmeasured"):
        sizes, rows = tuned.architecture.facts, tuned.embedding_rows
        cost = (
            cost_of_nf4(run, tuned.source, sizes, rows, data, tuned.tokenizer.path)
            if run.result.tuning == "helped"
            else None
        )
        if not (cost and cost.large):
            return None, []
    sheet = Sheet.load(sit(run, tuned, original.base, tuned.adapter, original.exam).path)
    judged = judge(run, original.exam, original.metrics, {"trained": trained, "merged": sheet.rows}).facts
    return Figures(metrics=judged.means["merged"], general_kl=sheet.general_kl), judged.comparisons


def _overfit_from(result: Outcome) -> tuple[int, float, float] | None:
    """The step with the lowest held-out loss, that loss and the last, if it rose while the training loss fell."""
    if not (result.eval_loss and result.loss):
        return None
    (at, lowest), last = min(result.eval_loss, key=lambda point: point[1]), result.eval_loss[-1][1]
    losses, share = [loss for _, loss in result.loss], max(1, len(result.loss) // 8)
    then = losses[max(0, at - share) : max(at, 1)]
    fell = sum(losses[-share:]) / share < sum(then) / len(then)
    return (at, lowest, last) if at and fell and last > lowest + OVERFIT_RISE * max(1, lowest) else None


def _caveats(run: Run, data: Data | None, samples: int) -> list[str]:
    """What may flatter a gain."""
    config, found = run.config, []
    if config.adapter and (config.data.train or config.data.eval):
        found.append("The adapter was trained elsewhere, so this holds only if it never saw these rows.")
    elif data and config.train.keep_best and data.facts.examples < samples + CURVE_ROWS:
        found.append("train.keep_best chose its step on some of these rows, which flatters the figure a little.")
    if data and any("also held out" in warning for warning in data.facts.warnings):
        found.append("Some of the held-out rows are among the training rows too, which flatters the figure.")
    return found


def _confusions(summary: Summary, rows: Sequence[RowScore]) -> list[Confusion]:
    pairs = collections.Counter(
        (expected.strip(), row.text.strip())
        for (_, expected), row in zip(summary.questions, rows, strict=False)
        if expected is not None and row.text is not None and not row.exact
    )
    return [Confusion(expected=a, answered=b, rows=count) for (a, b), count in pairs.most_common(CONFUSIONS_KEPT)]
