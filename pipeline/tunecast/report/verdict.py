"""The verdict in plain words. No sentence quotes a row, since the card holds them too."""

from collections.abc import Sequence

from tunecast import progress
from tunecast.outcome import Comparison, FileResult, Outcome, PhaseResult, Statement, Verdict

SHARES = {"exact_match": "exact match", "json": "valid JSON", "json_fields": "JSON fields", "tool_call": "tool calls"}
SHARES |= {"preferred": "preference accuracy"}
NAMES = SHARES | {"chrf": "chrF", "loss": "loss"}
BAD = ("hurt", "degraded", "unsound")
OPEN = ("unclear", "unmeasured", "close")
FORGETTING_KL = 1.0


def name(metric: str) -> str:
    """A user's metric goes without its folder."""
    return NAMES.get(metric) or metric.rpartition("/")[2]


def title(metric: str) -> str:
    return name(metric)[0].upper() + name(metric)[1:] if metric in SHARES else name(metric)


def value(metric: str, number: float) -> str:
    return f"{number:.1%}" if metric in SHARES else f"{number:.3f}"


def stated(found: Comparison, other: str) -> str:
    scale, form, unit = (100, "+.1f", " points") if found.metric in SHARES else (1, "+.3f", "")
    change, low, high = (format(scale * each, form) for each in (found.after - found.before, *found.interval))
    return (
        f"{name(found.metric)} {value(found.metric, found.after)}, against {value(found.metric, found.before)} {other} "
        f"({change}{unit}, 95% interval {low} to {high}, {found.rows} rows)"
    )


def _task(comparisons: Sequence[Comparison]) -> list[Comparison]:
    return [each for each in comparisons if each.metric != "loss"]


def _settle(comparisons: Sequence[Comparison]) -> list[str]:
    needed = [each.rows_needed for each in comparisons if each.rows_needed]
    return (
        [f"About {min(needed):,} rows would settle it: raise verify.samples, and hold out that many."] if needed else []
    )


def on_tuning(result: Verdict, why_not: str, overfit: tuple[int, float, float] | None) -> Statement:
    deciding = _task(result.comparisons) or result.comparisons
    figures = "; ".join(stated(each, "for the original") for each in result.comparisons)
    advice = []
    if result.tuning == "unmeasured":
        text = f"Whether tuning helped is unmeasured: {why_not or 'there are too few held-out rows'}."
        if figures:
            advice.append(f"All that is known: {figures}.")
    elif result.tuning == "unclear":
        text = f"It is unclear whether tuning helped: {figures}."
        if {each.finding for each in deciding} >= {"better", "worse"}:
            advice.append("One metric rose and another fell. Set metrics to the one that matters.")
        elif all(each.metric in SHARES and each.before == 1 for each in deciding):
            lower = ", and the tuned model does not" if any(each.after < 1 for each in deciding) else ""
            advice.append(f"The original already gets every one of these rows right{lower}. It may need no tuning.")
        advice += _settle(deciding)
    else:
        text = f"Tuning {result.tuning}: {figures}."
        worse = "The original is the better model. Try a lower train.learning_rate, fewer epochs, or train.base=16bit."
        if result.tuning == "hurt":
            advice.append(worse)
    if why_not and result.tuning != "unmeasured":
        advice.append(f"The original was not scored in full: {why_not}.")
    if overfit:
        advice.append(
            "Overfitting began after step {}: held-out loss was {:.3f} there, and {:.3f} at the end. "
            "Train for less long, or set train.keep_best=true.".format(*overfit)
        )
    if (forgot := result.models["trained"].general_kl or 0) > FORGETTING_KL:
        advice.append(
            f"Outside the task it now answers very differently (general KL {forgot:.2f}). If it must still chat, lower "
            "train.learning_rate or add general rows."
        )
    return Statement(about="tuning", word=result.tuning, text=text, advice=advice)


def on_phase(phase: PhaseResult) -> Statement:
    named = f"hase {phase.phase} ({phase.method})"
    figures = "; ".join(stated(each, "before it") for each in phase.comparisons)
    texts = {
        "unmeasured": f"Whether p{named} helped is unmeasured: it has too few held-out rows.",
        "unclear": f"It is unclear whether p{named} helped: {figures}.",
    }
    advice = _settle(phase.comparisons[:1]) if phase.tuning == "unclear" else []
    if phase.tuning == "hurt":
        advice.append("Lower its learning_rate, or take it out. What came before it is kept.")
    text = texts.get(phase.tuning, f"P{named} {phase.tuning}: {figures}.")
    return Statement(about=f"phase {phase.phase}", word=phase.tuning, text=text, advice=advice)


def phase_in_file(quant: str, means: dict[str, float]) -> str:
    return f"In {quant}: {'; '.join(f'{name(metric)} {value(metric, mean)}' for metric, mean in means.items())}."


def on_original_weights(comparisons: Sequence[Comparison]) -> list[str]:
    """A task metric decides, and loss where the task metrics tie."""
    moved = [each for each in _task(comparisons) if each.after != each.before]
    gains = moved if moved else [each for each in comparisons if each.finding == "better"]
    if not gains or any(each.after < each.before for each in moved):
        return []
    sure = "would" if any(each.finding == "better" for each in gains) else "may"
    figures = "; ".join(stated(each, "as trained") for each in gains)
    return [f"The original weights {sure} give the better file: {figures}. merge.onto=original needs no training."]


def on_file(file: FileResult, differing: int, answers: int, lost: float, line: float, moved: bool) -> Statement:
    assert file.fidelity
    opening = {"same": "is the model that was trained", "close": "is close to the trained model"}
    task = _task(file.comparisons)
    spread = " (95% interval {:.4f} to {:.4f}, ".format(*file.kl_interval) if file.kl_interval else " ("
    parts = [*(stated(each, "as trained") for each in task), f"KL {file.kl:.4f}{spread}{file.rows} rows)"]
    if answers:
        parts.append(f"{differing} of {answers} answers differ")
    text = f"{file.quant} {opening.get(file.fidelity, 'is degraded')}: {'; '.join(parts)}."
    advice = [f"It was merged onto the original weights, and its KL from that model is {lost:.4f}."] if moved else []
    if file.kl_before_fit is not None:
        advice.append(f"Fitting took its KL from {file.kl_before_fit:.4f} to {file.kl:.4f}.")
    elif file.unfitted and file.fidelity != "same":
        advice.append(f"It was not fitted: {file.unfitted}.")
    if lost > line:
        advice.append(f"A KL over {line:g} counts as degraded.")
    if file.fidelity == "close" and (unsure := in_doubt(file)):
        advice.append(f"A true drop of {-100 * unsure[0].interval[0]:.0f} points is not ruled out.")
        advice += _settle(unsure)
    return Statement(about=file.quant, word=file.fidelity, text=text, advice=advice)


def in_doubt(file: FileResult) -> list[Comparison]:
    """The shares that fell, and may have fallen by over five points."""
    return [
        each
        for each in file.comparisons
        if each.after < each.before and each.metric in SHARES and each.interval[0] < -0.05
    ]


def instead(file: FileResult | None) -> str:
    if file:
        return f"The smallest type known to do is {file.quant}, at {progress.size(file.bytes)}."
    return "Try a larger type, export.quants=[auto] or, if it was not fitted, export.fit=true. None trains again."


def statements(result: Outcome) -> list[Statement]:
    """The three answers, with bad news first."""
    found = list(result.verdict)
    checks = [check for check in result.checks if check.name not in ("gate", "verify.require") or check.passed]
    if result.files and result.stages and checks:
        count, failed = len(checks), sum(not check.passed for check in checks)
        text = f"The export is sound: all {count} checks passed."
        if failed:
            text = f"The export is not sound: {failed} of {count} checks failed."
        more = [f"{len(result.not_run)} more could not run."] if result.not_run else []
        found.insert(
            1 + len(result.phases),
            Statement(about="export", word="unsound" if failed else "sound", text=text, advice=more),
        )
    return sorted(found, key=lambda each: each.word not in BAD)


def against_original(quant: str, word: str, comparisons: Sequence[Comparison]) -> str:
    opening = {"helped": "is better than", "hurt": "is worse than"}.get(word, "is not clearly different from")
    return f"{quant} {opening} the original: {'; '.join(stated(each, 'for it') for each in comparisons)}."
