"""The verdict on each phase: did it help, and is it in the files?"""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tunecast.checks import paired, scores
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Made
from tunecast.engine.step import step
from tunecast.errors import CheckError
from tunecast.model.base import Base
from tunecast.outcome import Comparison, Findings, PhaseResult, Tuning
from tunecast.report import verdict
from tunecast.stages.merge import original_base
from tunecast.stages.phase import Prepared, Turn, turns
from tunecast.stages.phase.objective import Objective
from tunecast.stages.phase.rows import JUDGED
from tunecast.stages.phase.scores import MARGIN, REFERENCE, Measures, Paper, ScorePhase, ScorePhaseFile, Sheet
from tunecast.stages.reference import sample_count
from tunecast.stages.tuning import Judged, require_helped
from tunecast.stages.values import Tuned
from tunecast.stages.verify import Checked, file_name
from tunecast.store import files
from tunecast.store.content import Content


@dataclass(frozen=True)
class Scored:
    paper: Paper
    reference: Content
    """The model after the phase, with the model before it as its base."""
    after: Measures
    result: PhaseResult


def _states(tuned: Tuned) -> list[Tuned]:
    """The model before the first phase, and after each."""
    return [*_states(tuned.before), tuned] if tuned.before else [tuned]


def _score(run: Run, tuned: Tuned, base: Base, paper: Paper, after: Made[Facts] | None = None) -> Made[Facts]:
    against = after.part(REFERENCE) if after else None
    return run.obtain(ScorePhase(base, tuned.adapter, tuned.embedding_rows, paper, against, run.config.train.device))


def _compare(before: Measures, after: Measures) -> tuple[Tuning, list[Comparison]]:
    """The first measure decides. A margin can grow while no choice changes."""
    found = paired.compare_all(before, after)
    return paired.tuning(found[:1], list(after)[:1]), found


@step("tuning", trails=True, when=lambda config: config.phases)
def judge_phases(run: Run, tuned: Tuned, phases: Sequence[Prepared], judged: Judged) -> list[Scored]:
    states, result = _states(tuned), run.result
    found = [_judge(run, *each) for each in zip(turns(run.config), phases, states, states[1:], strict=False)]
    result.phases = [each.result for each in found]
    if not judged.original.exam.held_out and judged.original.base and phases[-1].data.facts.held_out:
        original = _score(run, dataclasses.replace(tuned, made=None), judged.original.base, found[-1].paper)
        result.tuning, result.comparisons = _compare(Sheet.load(original.path).measures, found[-1].after)
        result.verdict = [verdict.on_tuning(result, "", None)]
    result.verdict += map(verdict.on_phase, result.phases)
    if not run.reaches("verify"):
        require_helped(run)
    return found


def _judge(run: Run, turn: Turn, rows: Prepared, before: Tuned, after: Tuned) -> Scored:
    data, aim = rows.data, Objective.of(turn.settings, rows.data.facts.stops)
    held_out = data.part("held_out.jsonl" if aim.method == "sft" else JUDGED)
    samples = sample_count(run, after.architecture, data)
    paper = Paper(aim.method, held_out, samples, after.tokenizer, aim.stops, aim.reward, aim.max_tokens)
    later = _score(run, after, after.base, paper)
    earlier = _score(run, before, before.base, paper, later)
    measures = Sheet.load(later.path).measures
    word, comparisons = (
        _compare(Sheet.load(earlier.path).measures, measures) if data.facts.held_out else ("unmeasured", [])
    )
    assert after.made
    curves = files.read_json(after.made.path / "training.json")
    curve = curves.get("reward") or curves["loss"]
    result = PhaseResult(phase=turn.number, method=aim.method, tuning=word, comparisons=comparisons, curve=curve)
    return Scored(paper, earlier.part(REFERENCE), measures, result)


@step("verify", per_file=True, when=lambda config: config.phases)
def check_phases(run: Run, checked: Checked, phases: Sequence[Scored], tuned: Tuned) -> Checked:
    file, last = checked.file, phases[-1]
    if file.moved:
        base = original_base(run, tuned)
        moved = _score(run, _states(tuned)[-2], base, last.paper, _score(run, tuned, base, last.paper))
        last = dataclasses.replace(last, reference=moved.part(REFERENCE))
    for each in (*phases[:-1], last):
        sheet = Sheet.load(
            run.obtain(ScorePhaseFile(file.content, each.paper, each.reference, run.tools.for_checks())).path
        )
        if each.result.comparisons:
            each.result.files[file.quant] = {name: statistics.fmean(values) for name, values in sheet.measures.items()}
            told = next(one for one in run.result.verdict if one.about == f"phase {each.result.phase}")
            told.advice.append(verdict.phase_in_file(file.quant, each.result.files[file.quant]))
    findings = Findings()
    scores.judge_effect(findings, sheet.against, "last phase", "the last phase", "the model before it")
    run.result.extend(findings, file_name(run, file))
    if findings.failures:
        run.note(run.step.model_copy(update={"status": "failed", "reason": findings.failures[0].detail}))
        raise CheckError(f"{file.quant} failed its checks, so nothing was published.\n{findings.failure_text()}")
    measured = paired.compare_all(last.after, sheet.measures)[:1] if last.result.comparisons else []
    return dataclasses.replace(checked, beside=[each for each in measured if each.metric not in (paired.LOSS, MARGIN)])
