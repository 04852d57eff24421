"""Chooses the word on the tuning and on each phase, from their scores and the yardsticks'."""

from tunecast.engine import Run
from tunecast.evaluation import compare
from tunecast.evaluation.score import Scores
from tunecast.model.base import Model
from tunecast.outcome import Statement, Verdict
from tunecast.report import verdict as words
from tunecast.stages.original import Original
from tunecast.stages.phase.effect import Effect, on_answers
from tunecast.stages.values import Tuned

TO_BEAT = ("original", "imported", "prompted", "retrieval", "commonest")
"""What the user has without this run's training."""


def judge(verdict: Verdict, found: dict[str, Scores], trained: Scores, metrics: list[str]) -> str:
    """Sets the word on the tuning, and returns the yardstick that it goes by."""
    verdict.comparisons = compare.compare(found.get("original", Scores()).measures, trained.measures)
    said = {"original": compare.tuning(verdict.comparisons, metrics)}
    verdict.against["original"] = verdict.comparisons
    for name in (each for each in found if each not in ("original", "base")):
        compared = compare.compare(found[name].measures, trained.measures)
        verdict.against[name] = [each for each in compared if each.metric != compare.LOSS or name == "imported"]
        said[name] = (compare.tuning if name == "imported" else compare.against_yardstick)(compared, metrics)
    verdict.beaten_by = [name for name, word in said.items() if word == "hurt" and name != "teacher"]
    verdict.tuning = compare.worst(said[name] for name in TO_BEAT if name in said)

    def lead(name: str) -> float:
        gains = [each.gain for each in verdict.against[name] if each.metric not in ("loss", "json")]
        return min(gains, default=0)

    return min((name for name in TO_BEAT if said.get(name) == verdict.tuning), key=lead)


def judge_phases(run: Run, verdict: Verdict, last: Effect, original: Model, start: Tuned) -> str:
    """As `judge`, for a job whose only rows are preferences or prompts. An imported adapter's gain is not its own."""
    verdict.tuning, verdict.comparisons, written = last.against(run, original, original=True)
    verdict.against["original"] = [*verdict.comparisons, *written]
    verdict.beaten_by = ["original"] if verdict.tuning == "hurt" else []
    if not run.config.adapter:
        return "original"
    word, own, written = last.against(run, start.model)
    verdict.against["imported"] = [*own, *written]
    verdict.beaten_by += ["imported"] if word == "hurt" else []
    verdict.tuning = compare.worst([word, verdict.tuning])
    return "imported" if word == verdict.tuning else "original"


def on_the_beaten(verdict: Verdict, yardstick: str, classifies: bool) -> list[Statement]:
    """The statement on the tuning names its own yardstick already."""
    simple = "a linear classifier" if classifies else "copying the nearest training row's answer"
    who = words.YARDSTICKS | {"simple": simple}
    others = (
        name
        for name in verdict.beaten_by
        if name != yardstick and (name in ("simple", "retrieval") or yardstick not in TO_BEAT[:2])
    )
    return [words.on_beaten(name, verdict.against[name], who[name]) for name in others]


def has_flaws_to_name(effect: Effect) -> bool:
    """With no answers to go by, a long one is a flaw only if the phase made it so."""
    return effect.result.method != "grpo" or bool(compare.dropped(effect.result.on_answers))


def judge_on_task(effect: Effect, before: Scores, after: Scores, original: Original, has_those_rows: bool) -> None:
    """The job's own rows judge an `sft` phase that holds out none, and show what any other phase undid."""
    result, compared = effect.result, on_answers(before, after)
    if effect.eval_set.method == "sft" and not effect.written:
        result.comparisons = [
            each for each in compare.compare(before.measures, after.measures) if each.metric == "loss"
        ]
        result.on_answers = compared
        word = compare.tuning([*compared, *result.comparisons], [metric.name for metric in original.metrics])
        result.tuning = "hurt" if compare.dropped(compared) else word
    elif not has_those_rows:
        result.on_task = compared
