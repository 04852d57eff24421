"""What each phase changed on its own held-out rows, and whether that is in a file."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tunecast.engine import Run
from tunecast.evaluation import compare
from tunecast.evaluation.answers import ANSWERS
from tunecast.evaluation.eval_set import EvalSet
from tunecast.evaluation.figures import check_effect
from tunecast.evaluation.metrics import Metric
from tunecast.evaluation.score import Scores
from tunecast.model.base import Model
from tunecast.outcome import Comparison, Findings, PhaseResult, Tuning
from tunecast.stages.evaluate import Evaluated, evaluate_file, evaluate_model, scored
from tunecast.stages.merge import original_base
from tunecast.stages.phase import NumberedPhase, Prepared, numbered_phases
from tunecast.stages.phase.objective import Objective
from tunecast.stages.phase.rows import HELD_OUT_ITEMS
from tunecast.stages.reference import sample_count
from tunecast.stages.values import File, Tuned

LONGEST_ANSWER = 512
"""Tokens scored in each answer."""


@dataclass(frozen=True)
class Effect:
    eval_set: EvalSet
    """It follows the model after the phase."""
    metrics: tuple[Metric, ...]
    before: Evaluated
    after: Evaluated
    scores: Scores
    """Of the model after the phase."""
    result: PhaseResult

    def against(self, run: Run, other: Evaluated) -> tuple[Tuning, list[Comparison]]:
        """The first measure decides."""
        found = compare.compare(scored(run, other, self.eval_set, self.metrics).measures, self.scores.measures)
        return compare.tuning(found[:1], list(self.scores.measures)[:1]), found


def effects(run: Run, tuned: Tuned, phases: Sequence[Prepared]) -> list[Effect]:
    states = tuned.history
    return [_effect(run, *each) for each in zip(numbered_phases(run.config), phases, states, states[1:], strict=False)]


def _effect(run: Run, phase: NumberedPhase, rows: Prepared, before: Tuned, after: Tuned) -> Effect:
    data, aim = rows.data, Objective.of(phase.settings, rows.data.facts.stops)
    asked = EvalSet(
        tokenizer=after.tokenizer,
        rows=data.part("held_out.jsonl" if aim.method == "sft" else HELD_OUT_ITEMS),
        samples=sample_count(run, after.architecture, data),
        stops=aim.stops,
        max_tokens=aim.max_tokens or LONGEST_ANSWER,
        reads="whole" if aim.reward else "logprobs",
        method=aim.method,
    )
    metrics, curve = (aim.reward,) if aim.reward else (), after.curve("reward") or after.curve()
    eval_set, earlier, later = _evaluate_both(run, asked, before.model, after.model)
    result = PhaseResult(phase=phase.number, method=aim.method, tuning="unmeasured", comparisons=[], curve=curve)
    found = Effect(eval_set, metrics, earlier, later, scored(run, later, eval_set, metrics), result)
    if data.facts.held_out:
        result.tuning, result.comparisons = found.against(run, earlier)
    return found


def _evaluate_both(run: Run, eval_set: EvalSet, before: Model, after: Model) -> tuple[EvalSet, Evaluated, Evaluated]:
    later = evaluate_model(run, after, dataclasses.replace(eval_set, follows=None))
    following = dataclasses.replace(eval_set, follows=later.part(ANSWERS))
    return following, evaluate_model(run, before, following), later


def in_file(
    run: Run, file: File, phases: Sequence[Effect], tuned: Tuned
) -> tuple[list[Scores], Findings, list[Comparison]]:
    """Its scores on each phase's rows, whether it carries the last phase, and that phase's deciding measure."""
    last = phases[-1]
    if file.moved:
        base = original_base(run, tuned)
        models = (each.model.on(base) for each in tuned.history[-2:])
        eval_set, before, after = _evaluate_both(run, last.eval_set, *models)
        last = dataclasses.replace(last, eval_set=eval_set, before=before, after=after)
    found, findings = [], Findings()
    for each in (*phases[:-1], last):
        answers = evaluate_file(run, file.gguf(run.tools.for_checks()), each.eval_set, file.quant)
        found.append(scored(run, answers, each.eval_set, each.metrics, each.after, each.before))
    check_effect(findings, found[-1].effect, "last phase", "the last phase", "the model before it")
    measured = compare.compare(last.scores.measures, found[-1].measures)[:1] if last.result.comparisons else []
    return found, findings, [each for each in measured if each.metric not in (compare.LOSS, compare.MARGIN)]
