"""Compares two models row by row, and says whether a difference is more than noise. docs/verdict.md has the method."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from tunecast.checks.scores import Z_95
from tunecast.outcome import Comparison, Tuning

LOSS = "loss"
ONE_SIDED = 0.025
ALL_METRICS = 0.04
"""The chance of a false finding in one direction, shared out among the metrics."""
LOSS_AS_WITNESS = 0.01
"""Beside task metrics, loss can only speak against a model, and this is its chance of doing so falsely."""
SMALLEST_OF_NOTE = 0.05
"""The difference that "would settle it" is counted for, when the one that was seen is smaller."""
Z_POWER = 0.84


def compare_all(before: Mapping[str, Sequence[float]], after: Mapping[str, Sequence[float]]) -> list[Comparison]:
    """Each measure on the rows that both have, with loss last. One that has fewer than two rows is left out."""
    tasks = [name for name in after if name != LOSS]
    levels = dict.fromkeys(tasks, min(ONE_SIDED, ALL_METRICS / max(1, len(tasks))))
    levels[LOSS] = LOSS_AS_WITNESS if tasks else ONE_SIDED
    rows = {name: min(len(before.get(name, ())), len(after.get(name, ()))) for name in levels}
    return [compare(name, before[name][:n], after[name][:n], levels[name]) for name, n in rows.items() if n > 1]


def compare(metric: str, before: Sequence[float], after: Sequence[float], level: float = ONE_SIDED) -> Comparison:
    import numpy
    from scipy import stats

    changes, count = numpy.subtract(after, before), len(after)
    change, ups, downs = float(changes.mean()), int((changes > 0).sum()), int((changes < 0).sum())
    if binary := {*before, *after} <= {0, 1}:
        # Bonett and Price's interval keeps a width when no row changes.
        middle = (ups - downs) / (count + 2)
        spread = math.sqrt((ups + downs + 2) / (count + 2) - middle**2)
        half = Z_95 * spread / math.sqrt(count + 2)
        low, high = max(-1, min(change, middle - half)), min(1, max(change, middle + half))
    else:
        spread = float(changes.std(ddof=1))
        half = stats.t.ppf(1 - ONE_SIDED, count - 1) * spread / math.sqrt(count)
        low, high = change - half, change + half

    def chance() -> float:
        """McNemar's mid-p test. Scores of text are skewed, so their signs are permuted, where t would assume a bell."""
        if binary:
            changed = stats.binom(ups + downs, 0.5)
            return float(changed.sf(max(ups, downs)) + changed.pmf(max(ups, downs)) / 2)
        options = {"permutation_type": "samples", "alternative": "greater", "n_resamples": 1999, "random_state": 0}
        return float(stats.permutation_test((changes * numpy.sign(change),), numpy.mean, batch=200, **options).pvalue)

    finding: Literal["better", "worse"] | None = None
    if not low <= 0 <= high and chance() <= level:
        finding = "better" if (change > 0) == (metric != LOSS) else "worse"
    needed = ((stats.norm.isf(level) + Z_POWER) * spread / max(abs(change), SMALLEST_OF_NOTE)) ** 2
    # However large the difference, fewer rows than this cannot show it.
    needed = max(needed, math.log2(1 / level) + 1, 1.5 * count * (abs(change) >= SMALLEST_OF_NOTE))
    return Comparison(
        metric=metric,
        before=float(numpy.mean(before)),
        after=float(numpy.mean(after)),
        interval=(low, high),
        rows=count,
        finding=finding,
        rows_needed=None if finding or needed <= count else 10 * math.ceil(needed / 10),
    )


def tuning(comparisons: Sequence[Comparison], metrics: Sequence[str]) -> Tuning:
    """Loss falls whenever a model learns the rows' wording, so where there are task metrics it cannot say `helped`."""
    found = {each.metric: each.finding for each in comparisons}
    deciding = [name for name in metrics if name != LOSS] or [LOSS]
    if not all(name in found for name in deciding):
        return "unmeasured"
    findings = {found[name] for name in deciding} - {None}
    if findings == {"better"}:
        return "helped"
    return "hurt" if findings == {"worse"} or (not findings and found.get(LOSS) == "worse") else "unclear"


def dropped(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """The task metrics that fell beyond noise. A file's loss is left to its KL, which has a stated line."""
    return [each for each in comparisons if each.finding == "worse" and each.metric != LOSS]
