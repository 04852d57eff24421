"""Did tuning help? Holds the model as trained against the original, row by row."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from tunecast.engine import Run, step
from tunecast.errors import CheckError
from tunecast.evaluation import compare, general
from tunecast.evaluation.eval_set import EvalSet
from tunecast.evaluation.figures import figures
from tunecast.evaluation.score import Scores
from tunecast.model.base import Model
from tunecast.outcome import Answers, Confusion, Figures, Findings, Statement, Tuning, Verdict
from tunecast.report import verdict as words
from tunecast.stages.data import CURVE_ROWS, Data
from tunecast.stages.evaluate import evaluate_model, scored
from tunecast.stages.original import OUT_OF_TIME, Original
from tunecast.stages.phase import Prepared
from tunecast.stages.phase.effect import Effect, effects
from tunecast.stages.reference import Recorded, Summary
from tunecast.stages.rounding import cost_of_nf4
from tunecast.stages.values import Tuned
from tunecast.store import records
from tunecast.store.artifacts import Artifact

ANSWERS_KEPT = 200
CONFUSIONS_KEPT = 10
OVERFIT_RISE = 0.05
"""In nats, and as a share of the lowest held-out loss: it must rise by both."""


@dataclass(frozen=True)
class Baseline:
    """The model as trained, with all that a file is held against, and the verdict so far."""

    tuned: Tuned
    reference: Recorded
    original: Original
    eval_set: EvalSet
    trained: Scores
    on_original: Scores
    """The same adapter on the original weights, where that was measured."""
    phases: list[Effect]
    verdict: Verdict


@step("tuning", trails=True)
def assess_tuning(
    run: Run, tuned: Tuned, data: Data | None, phases: Sequence[Prepared], reference: Recorded, original: Original
) -> Baseline:
    plain, eval_set = original.eval_set, dataclasses.replace(original.eval_set, shown="short")
    found = {"original": scored(run, original.answers, plain, original.metrics)} if original.answers else {}
    if tuned.model.without_adapter() == original.model:
        found["base"] = found["original"]
    elif tuned.made:
        without_general = dataclasses.replace(plain, general=False)
        found["base"] = _scores(run, tuned.model.without_adapter(), without_general, original, reference.made)
    trained = found["trained"] = _scores(run, tuned.model, eval_set, original, reference.made)

    verdict = _described(run, tuned, reference, found)
    verdict.comparisons = compare.compare(found.get("original", Scores()).measures, trained.measures)
    verdict.tuning = compare.tuning(verdict.comparisons, [metric.name for metric in original.metrics])
    on_original = _on_original_weights(run, tuned, data, original, verdict.tuning)
    statement = _statement(run, data, original, verdict)
    if run.config.merge.onto == "trained":
        statement.advice += words.on_original_weights(compare.compare(trained.measures, on_original.measures))

    by_phase = effects(run, tuned, phases)
    if by_phase and not eval_set.rows and original.model and phases[-1].data.facts.held_out:
        answers = evaluate_model(run, original.model, by_phase[-1].eval_set, original=True)
        verdict.tuning, verdict.comparisons = by_phase[-1].against(run, answers)
        statement = words.on_tuning(verdict, OUT_OF_TIME if answers.facts.out_of_time else "", None)
    verdict.phases = [each.result for each in by_phase]
    verdict.verdict = [statement, *map(words.on_phase, verdict.phases)]

    if tuned.record and original.answers:
        records.save_run(run.store, tuned.record, {"original": original.answers.manifest.id})
    deliver(run, tuned, verdict)
    if not run.reaches("verify"):
        require_helped(run, verdict)
    return Baseline(tuned, reference, original, eval_set, trained, on_original, by_phase, verdict)


def deliver(run: Run, tuned: Tuned, verdict: Verdict) -> None:
    """To the caller, and to the store for `tunecast runs`."""
    run.show(verdict)
    if tuned.made:
        records.save_verdict(run.store, tuned.made.manifest.id, verdict)


def require_helped(run: Run, verdict: Verdict) -> None:
    if "helped" in run.config.verify.require and verdict.tuning != "helped":
        refuse(run, "helped", verdict.verdict[0].text)


def refuse(run: Run, asked: str, found: str) -> NoReturn:
    (findings := Findings()).add("verify.require", found, "")
    run.add_checks(findings, marks_step=False)
    raise CheckError(f"verify.require asks for {asked}, and nothing was published. {found}")


def add_answers(rows: Sequence[Answers], name: str, texts: Sequence[str | None]) -> None:
    for row, text in zip(rows, texts, strict=False):
        if text is not None:
            row.answers[name] = text


def _scores(run: Run, model: Model, eval_set: EvalSet, original: Original, reference: Artifact | None = None) -> Scores:
    if not (eval_set.rows or eval_set.general):
        return Scores()
    answers = evaluate_model(run, model, eval_set, reference)
    return scored(run, answers, eval_set, original.metrics, original.answers if eval_set.general else None)


def _described(run: Run, tuned: Tuned, reference: Recorded, found: dict[str, Scores]) -> Verdict:
    """Each model's figures and answers. KL is the reference's, and so is the rest where no row is held out."""
    summary, first = Summary.at(reference.made.path), next((each for each in tuned.history if each.made), tuned)
    versions = (tuned.made or reference.made).manifest.versions
    verdict = Verdict(
        loss=first.curve(),
        eval_loss=first.curve("eval_loss"),
        versions=versions | {"llama.cpp": run.tools.runtime.version.removeprefix("llama.cpp ")},
    )
    for asked, answer in summary.questions[: min(reference.samples, ANSWERS_KEPT)]:
        verdict.answers.append(
            Answers(prompt=asked, expected=answer, answers={}, images=tuned.model.base.thumbnails(asked))
        )
    if found["trained"].general_texts:
        shown = general.EXCHANGES[: general.SHOWN]
        verdict.general_answers = [Answers(prompt=text, expected=None, answers={}) for text, _ in shown]
    for name, scores in found.items():
        recorded = {"base": summary.base, "trained": summary.trained}.get(name, [])[: reference.samples]
        verdict.models[name] = scores.over(figures(recorded) if recorded else Figures())
        add_answers(verdict.answers, name, scores.texts or [row.text for row in recorded])
        add_answers(verdict.general_answers, name, [] if name == "base" else scores.general_texts)
    if "exact_match" in found["trained"].measures:
        rows = zip(summary.questions, found["trained"].texts, found["trained"].exact, strict=False)
        wrong = collections.Counter(
            (expected.strip(), text.strip())
            for (_, expected), text, exact in rows
            if expected is not None and text is not None and not exact
        )
        verdict.confusions = [
            Confusion(expected=a, answered=b, rows=n) for (a, b), n in wrong.most_common(CONFUSIONS_KEPT)
        ]
    return verdict


def _statement(run: Run, data: Data | None, original: Original, verdict: Verdict) -> Statement:
    held_out = original.eval_set.rows
    why_not = original.absent if held_out or run.config.whole else "no rows are held out. Set data.eval"
    overfit = _overfit_from(verdict) if held_out and not run.config.train.keep_best else None
    statement = words.on_tuning(verdict, why_not, overfit)
    if verdict.tuning == "helped":
        statement.advice += _caveats(run, data, original.eval_set.samples)
    return statement


def _on_original_weights(run: Run, tuned: Tuned, data: Data | None, original: Original, tuning: Tuning) -> Scores:
    """Measured only where it may be the better file, or is the one that was asked for."""
    if not (original.model and data and original.eval_set.rows) or original.model.base == tuned.model.base:
        return Scores()
    asked_for = run.config.merge.onto != "trained"
    if not asked_for and tuning in ("helped", "unmeasured"):
        cost = cost_of_nf4(run, tuned, data) if tuning == "helped" else None
        if not (cost and cost.large):
            return Scores()
    eval_set = dataclasses.replace(original.eval_set, general=asked_for, shown="none")
    return _scores(run, tuned.model.on(original.model.base), eval_set, original)


def _overfit_from(verdict: Verdict) -> tuple[int, float, float] | None:
    """The step with the lowest held-out loss, that loss and the last, if it rose while the training loss fell."""
    if not (verdict.eval_loss and verdict.loss):
        return None
    (at, lowest), last = min(verdict.eval_loss, key=lambda point: point[1]), verdict.eval_loss[-1][1]
    losses, share = [loss for _, loss in verdict.loss], max(1, len(verdict.loss) // 8)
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
