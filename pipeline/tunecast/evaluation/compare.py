"""Compares two models row by row. This is the only test of significance; docs/statistics.md has the method."""

import collections
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tunecast import metrics
from tunecast.evaluation.figures import Z_95, exact_match
from tunecast.metrics import measures
from tunecast.outcome import Comparison

LOSS, MARGIN = measures.LOSS.name, measures.MARGIN.name
ONE_SIDED = 0.025
FAMILYWISE_LEVEL = 0.04
"""The false-positive rate in one direction, divided among the metrics on which any row changed."""
LOSS_LEVEL = 0.01
"""The significance level for loss beside task metrics, where it can only count against a model. It is halved if several
metrics changed, as they have then used up `FAMILYWISE_LEVEL`."""
ROUNDING = 1e-3
"""The loss, in nats, by which two runs of one model can differ in every row, and in the same direction."""
MIN_EFFECT_SIZE = 0.05
"""The effect size that `rows_needed` is computed for, when the observed difference is smaller."""
Z_POWER = 0.84
"""The z-score for 80% power."""
MOST_ENUMERATED = 300
"""With more changed rows than this, the test uses the normal approximation."""
RESAMPLES = 1999
STEPS = 2520
"""The exact test scales the largest change to this integer, which every number from 1 to 10 divides."""


class Row(NamedTuple):
    """One row's score. A measure is the sum of values over the sum of weights, added up over the groups."""

    value: float
    weight: float = 1
    group: int = 0
    lower_is_better: bool = False
    classes: Sequence[str] = ()
    """For a metric with its own `aggregate`: hashes of the expected answer and of the model's."""
    cluster: str = ""
    """Identifies related rows, such as one customer's, whose scores are not independent. Empty for unrelated rows."""


Measures = Mapping[str, Mapping[str, Row]]
"""Scores by metric, and then by the row's identity."""


def _weighted_values(rows: Sequence[Row], weight_rows: Sequence[Row]) -> list[float]:
    """Return the rows' values, scaled so that their plain mean is the measure under the weights of `weight_rows`."""
    totals = collections.defaultdict[int, float](float)
    for row in weight_rows:
        totals[row.group] += row.weight
    return [row.value * (len(rows) / totals[row.group]) for row in rows]


def mean(rows: Iterable[Row]) -> float:
    """Return the sum of values over the sum of weights, added up over the groups."""
    row_list = list(rows)
    return statistics.fmean(_weighted_values(row_list, row_list))


def value_of(metric: str, rows: Iterable[Row]) -> float:
    """Return a metric's value on these rows: their mean, or else what the metric's own `aggregate` gives."""
    aggregate, row_list = metrics.named(metric).aggregate, list(rows)
    return aggregate(*_class_ids(row_list)) if aggregate else mean(row_list)


def interval_of(metric: str, rows: Sequence[Row]) -> tuple[float, float]:
    """Return the 95% interval of a metric. It is wider if related rows tend to score alike."""
    value, (low, high) = value_of(metric, rows), _interval_of_unrelated_rows(metric, rows)
    margin = _margin_between_clusters(_value_on_subsets(metric, rows, rows), [row.cluster for row in rows])
    low, high = min(low, value - margin), max(high, value + margin)
    return (max(0, low), min(1, high)) if metrics.named(metric).is_share else (low, high)


def _interval_of_unrelated_rows(metric: str, rows: Sequence[Row]) -> tuple[float, float]:
    """Return Wilson's interval for right or wrong, and else a t interval or a bootstrap."""
    if aggregate := metrics.named(metric).aggregate:
        low, high, _ = _bootstrap_interval(
            aggregate, [row._replace(classes=(row.classes[0], "")) for row in rows], rows
        )
        # A bootstrap has no width when every row is right.
        return (low, high) if low < high else _interval_of_unrelated_rows("exact_match", rows)
    values = _weighted_values(rows, rows)
    if set(values) <= {0, 1} and not metrics.named(metric).has_unit:
        low, high = exact_match([bool(value) for value in values])["exact_match_interval"]
        return low, high
    return _interval_of_mean([0] * len(values), values, False)[:2]


def _value_on_subsets(metric: str, rows: Sequence[Row], weight_rows: Sequence[Row]) -> Callable[[Any], float]:
    """Return a function that gives the metric's value on the rows that a boolean mask selects."""
    import numpy

    if aggregate := metrics.named(metric).aggregate:
        ids = _class_ids(rows)
        return lambda mask: aggregate(*ids[:, mask])
    values = numpy.array(_weighted_values(rows, weight_rows))
    return lambda mask: float(values[mask].mean())


def _margin_between_clusters(statistic: Callable[[Any], float], clusters: Sequence[str]) -> float:
    """Return the half-width of a statistic's 95% interval if only the clusters are independent, or 0 without any.

    It is a jackknife: the statistic is computed on a mask that leaves out each cluster in turn.
    """
    import numpy
    from scipy import special

    names, ids = numpy.unique(
        [cluster or f"row {index}" for index, cluster in enumerate(clusters)], return_inverse=True
    )
    if not 1 < (count := len(names)) < len(clusters):
        return 0
    spread = numpy.std([statistic(ids != left_out) for left_out in range(count)])
    return float(special.stdtrit(count - 1, 1 - ONE_SIDED) * math.sqrt(count - 1) * spread)


def _class_ids(*models: Sequence[Row]) -> Any:
    """Return arrays of class ids: one for the expected answers, and then one for each model's."""
    import numpy

    names = [[row.classes[0] for row in models[0]], *([row.classes[1] for row in rows] for rows in models)]
    return numpy.unique(numpy.ravel(names), return_inverse=True)[1].reshape(len(names), -1)


def _shared_rows(before: Mapping[str, Row], after: Mapping[str, Row]) -> tuple[list[Row], list[Row]]:
    shared = [row for row in after if row in before]
    return [before[row] for row in shared], [after[row] for row in shared]


def compare(before: Measures, after: Measures) -> list[Comparison]:
    """Compare each measure on the rows that both have, with loss last. One with fewer than two rows is left out."""
    paired = {
        name: _shared_rows(before.get(name, {}), after[name]) for name in sorted(after, key=lambda name: name == LOSS)
    }
    paired = {name: (old, new) for name, (old, new) in paired.items() if len(new) > 1}
    changed = sum(
        name != LOSS and _weighted_values(old, new) != _weighted_values(new, new) for name, (old, new) in paired.items()
    )
    levels = dict.fromkeys(paired, min(ONE_SIDED, FAMILYWISE_LEVEL / max(1, changed)))
    levels[LOSS] = LOSS_LEVEL / (2 if changed > 1 else 1) if after.keys() - {LOSS} else ONE_SIDED
    return [_test_metric(name, old, new, levels[name]) for name, (old, new) in paired.items()]


def p_value_of_drop(metric: str, before: Mapping[str, Row], after: Mapping[str, Row]) -> float:
    """Return the one-sided mid-p value of the drop from `before` to `after`, on the rows that both have."""
    old, new = _shared_rows(before, after)
    return _p_value_of_change(metric, old, new, 1 if _lower_is_better(metric, new) else -1, mid=True)


def _lower_is_better(metric: str, rows: Iterable[Row]) -> bool:
    return not metrics.named(metric).higher_is_better or any(row.lower_is_better for row in rows)


def _test_metric(metric: str, old: Sequence[Row], new: Sequence[Row], level: float) -> Comparison:
    """Decide whether a metric has changed, at the one-sided significance `level`."""
    from scipy import special

    aggregate, count, lower = metrics.named(metric).aggregate, len(new), _lower_is_better(metric, new)
    old_values, new_values = _weighted_values(old, new), _weighted_values(new, new)
    is_binary = {*old_values, *new_values} <= {0, 1}
    if aggregate:
        before, after = value_of(metric, old), value_of(metric, new)
        low, high, spread = _bootstrap_interval(aggregate, old, new)
    else:
        before, after = statistics.fmean(old_values), statistics.fmean(new_values)
        low, high, spread = _interval_of_mean(old_values, new_values, is_binary)
    change = after - before
    # A gain has to hold across customers or documents. A drop in only a few of them is still worth reporting.
    if (change > 0) != lower:
        old_value, new_value = (_value_on_subsets(metric, rows, new) for rows in (old, new))
        clusters = [new_row.cluster or old_row.cluster for old_row, new_row in zip(old, new, strict=True)]
        margin = _margin_between_clusters(lambda mask: new_value(mask) - old_value(mask), clusters)
        limit = 1 if is_binary or aggregate else math.inf
        low, high = max(-limit, min(low, change - margin)), min(limit, max(high, change + margin))
        spread = max(spread, margin / Z_95 * math.sqrt(count))
    is_rounding = metric in (LOSS, MARGIN) and abs(change) < ROUNDING
    finding: Literal["better", "worse"] | None = None
    excludes_zero = not (is_rounding or low <= 0 <= high)
    if excludes_zero and _p_value_of_change(metric, old, new, math.copysign(1, change), mid=is_binary) <= level:
        finding = "better" if (change > 0) != lower else "worse"
    needed = ((special.ndtri(1 - level) + Z_POWER) * spread / max(abs(change), MIN_EFFECT_SIZE)) ** 2
    # However large the difference, fewer rows than this cannot show it.
    needed = max(needed, math.log2(1 / level) + 1, 1.5 * count if abs(change) >= MIN_EFFECT_SIZE else 0)
    return Comparison(
        metric=metric,
        before=before,
        after=after,
        # The interval includes zero whenever the test finds no change, so that the two agree.
        interval=(low, high) if finding else (min(low, 0), max(high, 0)),
        rows=count,
        finding=finding,
        rows_needed=None if finding or needed <= count else 10 * math.ceil(needed / 10),
        lower_is_better=lower,
    )


def _interval_of_mean(before: Sequence[float], after: Sequence[float], is_binary: bool) -> tuple[float, float, float]:
    """Return the 95% interval of the mean change, and the standard deviation of one row's change."""
    import numpy
    from scipy import special

    changes, count = numpy.subtract(after, before), len(after)
    change = float(changes.mean())
    if not is_binary:
        spread = float(changes.std(ddof=1))
        half = special.stdtrit(count - 1, 1 - ONE_SIDED) * spread / math.sqrt(count)
        return change - half, change + half, spread
    # Bonett and Price's interval keeps a width when no row changes.
    middle = float(changes.sum()) / (count + 2)
    spread = math.sqrt((numpy.count_nonzero(changes) + 2) / (count + 2) - middle**2)
    half = Z_95 * spread / math.sqrt(count + 2)
    return max(-1, min(change, middle - half)), min(1, max(change, middle + half)), spread


def _bootstrap_interval(aggregate: Any, old: Sequence[Row], new: Sequence[Row]) -> tuple[float, float, float]:
    """Return the same as `_interval_of_mean` for a metric with its own `aggregate`, by a paired bootstrap."""
    from scipy import stats

    def change(expected: Any, before: Any, after: Any) -> float:
        return aggregate(expected, after) - aggregate(expected, before)

    options = {"paired": True, "vectorized": False, "method": "percentile", "n_resamples": RESAMPLES, "random_state": 0}
    result = stats.bootstrap(tuple(_class_ids(old, new)), change, **options)
    low, high = map(float, result.confidence_interval)
    return low, high, float(result.standard_error) * math.sqrt(len(new))


def _p_value_of_change(metric: str, old: Sequence[Row], new: Sequence[Row], sign: float, mid: bool) -> float:
    """Return the one-sided p-value of the change in the direction `sign`, by a paired permutation test."""
    if not (aggregate := metrics.named(metric).aggregate):
        gains = [
            sign * (after - before)
            for before, after in zip(_weighted_values(old, new), _weighted_values(new, new), strict=True)
        ]
        return p_value(gains, mid) if any(gains) else 1.0
    from scipy import stats

    expected, *answers = _class_ids(old, new)

    def gain(before: Any, after: Any) -> float:
        return sign * (aggregate(expected, after) - aggregate(expected, before))

    options = {"permutation_type": "samples", "vectorized": False, "n_resamples": RESAMPLES, "random_state": 0}
    return float(stats.permutation_test(answers, gain, alternative="greater", **options).pvalue)


def p_value(gains: Iterable[float], mid: bool = False) -> float:
    """Return the chance of so large a sum if each gain had a random sign. With `mid`, this is McNemar's mid-p test.

    Scores of text are skewed, so the distribution of the sum is computed exactly, where a t test would assume it
    normal.
    """
    import numpy

    changes = numpy.array([gain for gain in gains if gain])
    if len(changes) > MOST_ENUMERATED:
        return statistics.NormalDist().cdf(-changes.sum() / numpy.linalg.norm(changes))
    sizes = numpy.maximum(1, numpy.rint(abs(changes) / abs(changes).max() * STEPS)).astype(int)
    sizes //= numpy.gcd.reduce(sizes)
    chances = numpy.ones(1)
    for size in sizes:
        chances = (numpy.pad(chances, (0, size)) + numpy.pad(chances, (size, 0))) / 2
    observed = sizes[changes > 0].sum()
    return float(chances[observed:].sum() - (chances[observed] / 2 if mid else 0))


def dropped(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Return the task metrics that fell significantly. A file's loss is left to its KL, which has a stated limit."""
    return [comparison for comparison in comparisons if comparison.finding == "worse" and comparison.metric != LOSS]


def leading(scores: Measures) -> str | None:
    """Return the main metric among those that have rows."""
    return metrics.main_of([name for name, rows in scores.items() if rows])


def merit(scores: Measures, metric: str) -> float:
    """Return a metric's value, negated where lower is better."""
    rows = scores[metric].values()
    return value_of(metric, rows) * (-1 if _lower_is_better(metric, rows) else 1)
