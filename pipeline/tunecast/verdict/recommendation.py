"""Answers "can I ship it?" from the served file's own scores. docs/how-it-works.md lists the rules."""

from collections.abc import Iterator, Mapping, Sequence, Set

from tunecast import metrics
from tunecast.evaluation import compare
from tunecast.evaluation.alterations import LABELS
from tunecast.evaluation.compare import LOSS, Measures, Row
from tunecast.outcome import Comparison, FileResult, Headline, Recommendation, Verdict
from tunecast.verdict import decide
from tunecast.verdict.decide import RIVALS, Role
from tunecast.verdict.statements import on_answers

MIN_ROWS, MIN_SCORE = 20, 0.7
"""`ship` needs this many scored rows and, unless `verify.require` sets a bound, this score on a percentage metric."""
MIN_GROUPS, MIN_COMPARED_SHARE = 10, 0.8
RIVAL_LEAD, ALTERED_DROP, PARAPHRASE_GAIN = 0.02, 0.1, 0.02
"""The smallest differences that matter, as shares."""
_DOUBTFUL = ("hurt", "beaten", "degraded", "unshown", "reticent")


def recommend(
    verdict: Verdict,
    scores: Measures,
    rivals: Mapping[str, Measures],
    metric_names: Sequence[str],
    has_bound: bool = False,
    paraphrased: Set[str] = frozenset(),
    altered: Mapping[str, Comparison] | None = None,
) -> tuple[Recommendation, Headline]:
    """Return the recommendation for the verdict's served file, whose scores are `scores`, and its headline."""
    file = verdict.served_file
    assert file
    metric = metrics.named(metrics.main_of([name for name in metric_names if scores.get(name)]) or LOSS)
    rows = scores.get(metric.name, {})
    decision = decide.decide(scores, rivals, metric_names)
    compared = {
        name: comparison
        for name, comparisons in decision.against.items()
        for comparison in comparisons
        if comparison.metric == metric.name and RIVALS[name].role not in (Role.TEACHER, Role.PEER)
    }
    headline = _headline(file.quant, metric.name, list(rows.values()), compared, verdict.simple_method)
    if file.wholly_right is not None:
        headline.text += f" {file.wholly_right:.1%} of its answers are right in every field."
    if file.calls_right not in (None, headline.score):
        headline.text += f" Of the rows that expect a tool call, {file.calls_right:.1%} get the right call."
    subjects = ("tuning", "simple", *(other.quant for other in verdict.files if other is not file))
    statements = [statement for statement in verdict.verdict if statement.about not in subjects]

    headline.text += "".join(f" {statement.text}" for statement in statements if statement.word == "selective")

    flaws = on_answers(file.quant, file.degenerate)
    rejecting = [statement.text for statement in flaws if statement.word == "degenerate"]
    if (tuning := decision.tuning if len(rows) > 1 else verdict.tuning) == "hurt":
        rejecting.append(f"It does worse than {RIVALS[decision.strongest].label}.")
    if file.constant:
        rejecting.append("It gives the same answer to every row.")

    doubts = list(_doubts_about_rivals(decision, compared, verdict)) if len(rows) > 1 else []
    doubts += [statement.text for statement in statements if statement.word in _DOUBTFUL]
    if not metric.shows_correctness or len(rows) < 2:
        measured = (
            f"Only {metric.label} was measured, which cannot tell" if len(rows) > 1 else "There is no score to tell"
        )
        doubts.append(f"{measured} a right answer from a wrong one. Read some answers before you rely on it.")
    elif len(rows) < MIN_ROWS:
        doubts.append(f"Only {len(rows)} rows were scored.")
    elif not has_bound:
        doubts += _doubts_about_level(file, metric.name, rows, paraphrased)
    if 0 < verdict.held_out_groups < MIN_GROUPS:
        doubts.append(
            f"The held-out rows come from only {verdict.held_out_groups} groups, which is too few to show how it does "
            "on a new one."
        )
    if (prompted := compared.get("prompted")) and prompted.rows < MIN_COMPARED_SHARE * len(rows):
        doubts.append(f"The original model with a few-shot prompt was scored on only {prompted.rows:,} of the rows.")
    if verdict.labelled_by_teacher:
        doubts.append("The held-out rows are model-labelled, so the score measures agreement with the teacher.")

    headline.reasons = [*rejecting, *doubts]
    headline.cautions = [*_on_alterations(altered or {}), *_on_paraphrases(metric.name, rows, paraphrased)]
    headline.cautions += [statement.text for statement in statements if statement.word in ("incomplete", "pruned")]
    return "reject" if rejecting else "review" if doubts or tuning != "helped" else "ship", headline


def _headline(
    quant: str, name: str, rows: Sequence[Row], compared: Mapping[str, Comparison], simple_method: str
) -> Headline:
    """State the file's score with its interval, beside that of its strongest rival."""
    if len(rows) < 2:
        return Headline(text=f"{quant} passed its checks, and has no score on held-out answers.")
    metric, score, interval = metrics.named(name), compare.value_of(name, rows), compare.interval_of(name, rows)
    low, high = map(metric.format, interval)
    text = f"{quant} has {metric.label} {metric.format(score)} (95% interval {low} to {high}, {len(rows):,} rows)"
    headline = Headline(text=f"{text}.", metric=name, score=score, interval=interval, rows=len(rows))
    if rival := min(compared, key=lambda rival: compared[rival].gain, default=None):
        headline.rival, headline.rival_score = rival, compared[rival].before
        label = decide.label_of(rival, simple_method)
        headline.text = f"{text}, against {metric.format(compared[rival].before)} for {label}."
    return headline


def _doubts_about_rivals(
    decision: decide.Decision, compared: Mapping[str, Comparison], verdict: Verdict
) -> Iterator[str]:
    """Yield a reason for each rival that the file is not shown to beat."""
    if decision.tuning == "unmeasured":
        yield "It could not be compared with the original model."
    elif decision.tuning == "unclear":
        yield f"It is not clearly better than {RIVALS[decision.strongest].label}."
    if simple := compared.get("simple"):
        label = decide.label_of("simple", verdict.simple_method)
        lead = RIVAL_LEAD * (abs(simple.before) if metrics.named(simple.metric).has_unit else 1)
        if "simple" in decision.beaten_by:
            yield f"It does worse than {label}."
        elif round(-simple.gain, 9) > lead:
            yield f"It scores below {label}, but with {simple.rows:,} rows the difference may be due to chance."


def _doubts_about_level(file: FileResult, name: str, rows: Mapping[str, Row], paraphrased: Set[str]) -> list[str]:
    """State the first figure that is too low to ship on, since a good mean can hide a poor one."""
    metric, unlike_training = metrics.named(name), [score for row, score in rows.items() if row not in paraphrased]
    figures = {
        "Its score": metric.is_share and compare.value_of(name, rows.values()) < MIN_SCORE,
        "On the rows that expect a tool call, its score": file.calls_right is not None and file.calls_right < MIN_SCORE,
        "The share of its answers that are right in every field": file.wholly_right is not None
        and file.wholly_right < MIN_SCORE,
        "Without the paraphrases of training rows, its score": metric.is_share
        and len(unlike_training) >= MIN_ROWS
        and compare.value_of(name, unlike_training) < MIN_SCORE,
    }
    advice = "If that is enough for you, set your own threshold in verify.require."
    return [f"{subject} is under {MIN_SCORE:.0%}. {advice}" for subject, is_low in figures.items() if is_low][:1]


def _on_alterations(altered: Mapping[str, Comparison]) -> list[str]:
    """State each significant drop of at least `ALTERED_DROP` on altered prompts, the largest first."""
    drops = [
        (name, change) for name, change in altered.items() if change.finding == "worse" and -change.gain >= ALTERED_DROP
    ]
    if not drops:
        return []
    drops.sort(key=lambda drop: drop[1].gain)
    metric, first = metrics.named(drops[0][1].metric), drops[0][1]
    figures = ", and ".join(f"{metric.format(change.after)} {LABELS[name]}" for name, change in drops)
    return [
        f"It is sensitive to how prompts are written: on {first.rows} rows, its score falls from "
        f"{metric.format(first.before)} to {figures}."
    ]


def _on_paraphrases(name: str, rows: Mapping[str, Row], paraphrased: Set[str]) -> list[str]:
    """State how many rows paraphrase a training row, if the score rests on them."""
    metric, others = metrics.named(name), [score for row, score in rows.items() if row not in paraphrased]
    if len(others) == len(rows):
        return []
    text = f"{len(rows) - len(others):,} of the {len(rows):,} scored rows paraphrase a training row"
    without = compare.value_of(name, others) if len(others) > 1 else None
    if without is not None and metric.is_share and compare.value_of(name, rows.values()) - without >= PARAPHRASE_GAIN:
        return [f"{text}. On the other rows, it has {metric.label} {metric.format(without)}."]
    return [f"{text}, so the score says little about new wording."] if 2 * len(others) < len(rows) else []
