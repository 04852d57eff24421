"""The verdict's statistics, in seeded simulations: it seldom finds what is not there, and mostly finds what is."""

import collections

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunecast.evaluation import compare
from tunecast.evaluation.compare import Row
from tunecast.verdict import decide


def by_row(scores):
    return {name: {str(at): Row(value) for at, value in enumerate(values)} for name, values in scores.items()}


def compare_all(before, after):
    return compare.compare(by_row(before), by_row(after))


def compare_one(name, before, after):
    return compare_all({name: before}, {name: after})[0]


def labels(chance, rows, falls, rises):
    """Right and wrong answers of two models, of which those shares change."""
    kind = chance.choice(4, rows, p=[falls, rises, 0.7 - falls, 0.3 - rises])
    return numpy.isin(kind, (0, 2)).astype(float).tolist(), numpy.isin(kind, (1, 2)).astype(float).tolist()


def skewed(chance, rows):
    hard = chance.exponential(size=rows)
    return [(hard * chance.lognormal(sigma=0.6, size=rows)).tolist() for _ in range(2)]


def verdicts(runs, rows, kinds, falls=0.1, rises=0.1):
    chance, counts = numpy.random.default_rng(0), collections.Counter()
    for _ in range(runs):
        pairs = {name: labels(chance, rows, falls, rises) if name != "chrf" else skewed(chance, rows) for name in kinds}
        pairs |= {name: ([1.0] * rows,) * 2 for name in kinds if name.startswith("constant")}
        pairs["loss"] = skewed(chance, rows)
        compared = compare_all(*({name: pair[side] for name, pair in pairs.items()} for side in (0, 1)))
        counts.update([decide.outcome_of(compared, kinds), *["degraded"] * bool(compare.dropped(compared))])
    return {word: counts[word] / runs for word in ("helped", "hurt", "degraded")}


CASES = [(rows, kinds) for rows in (8, 30, 200) for kinds in ([], ["exact_match"], ["chrf"], ["json", "a", "chrf"])]
CASES += [(rows, ["constant", "a", "constant too", "chrf"]) for rows in (8, 30, 200)]


@pytest.mark.parametrize(
    "runs, rows, kinds",
    [(400, 200, ["exact_match"]), *(pytest.param(1000, *case, marks=pytest.mark.full) for case in CASES)],
    ids=str,
)
def test_with_no_true_difference_each_finding_comes_up_in_at_most_a_twentieth_of_runs(runs, rows, kinds):
    print(found := verdicts(runs, rows, kinds))
    assert max(found.values()) <= 0.05


@pytest.mark.parametrize("kinds", [["exact_match"], ["exact_match", "constant", "constant too"]], ids=str)
def test_a_true_drop_of_ten_points_on_200_rows_of_which_a_fifth_change_is_mostly_caught(kinds):
    print(found := verdicts(400, 200, kinds, falls=0.15, rises=0.05))
    assert found["degraded"] >= 0.8 and found["hurt"] >= 0.8 and found["helped"] == 0


def test_few_rows_are_unclear_and_the_count_that_is_named_would_settle_it():
    before, after = [1] * 8, [1] * 6 + [0] * 2
    found = compare_one("exact_match", before, after)
    assert (
        decide.outcome_of([found], ["exact_match"]) == "unclear" and found.interval[0] < -0.25 < 0 < found.interval[1]
    )
    times = -(-found.rows_needed // 8)
    assert compare_one("exact_match", before * times, after * times).finding == "worse"


def test_a_lower_loss_alone_is_no_help_where_there_is_a_task_metric_but_a_higher_one_is_harm():
    low, high = ({"exact_match": [1.0] * 30, "loss": [loss + at / 99 for at in range(30)]} for loss in (1, 3))
    high["loss"].reverse()
    assert decide.outcome_of(compare_all(high, low), ["exact_match"]) == "unclear"
    assert decide.outcome_of(compare_all(low, high), ["exact_match"]) == "hurt"
    assert decide.outcome_of(compare_all({"loss": high["loss"]}, {"loss": low["loss"]}), []) == "helped"
    assert decide.outcome_of(compare_all({}, low), ["exact_match"]) == "unmeasured"


def test_a_drop_whose_interval_excludes_zero_is_not_called_noise():
    found = compare_one("exact_match", [1] * 23 + [0] * 11 + [1] * 166, [0] * 23 + [1] * 177)
    assert found.interval[1] < 0 and found.finding == "worse"


def test_a_constant_metric_takes_no_share_of_the_threshold_and_p_is_exact():
    before, after = [1.0] * 12 + [0.5] * 3 + [1.0] * 33, [0.5] * 12 + [1.0] * 36
    assert compare.p_value(numpy.subtract(before, after)) == pytest.approx(576 / 2**15)
    constant = {"json": [1.0] * 48, "chrf": [0.5] * 48}
    assert compare_all(constant | {"json_fields": before}, constant | {"json_fields": after})[-1].finding == "worse"


SCORES = st.lists(st.sampled_from([0, 1 / 3, 0.5, 1]), min_size=12, max_size=12)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(SCORES, SCORES), min_size=1, max_size=3))
def test_an_interval_excludes_zero_exactly_when_there_is_a_finding(metrics):
    for found in compare_all(*({str(at): pair[side] for at, pair in enumerate(metrics)} for side in (0, 1))):
        assert bool(found.finding) == (not found.interval[0] <= 0 <= found.interval[1])


@pytest.mark.parametrize("rows", [30, 200])
@pytest.mark.parametrize("others", [0, 0.3], ids=["all level", "one level"])
def test_with_no_true_difference_from_the_best_baseline_helped_comes_up_in_at_most_a_twentieth_of_runs(rows, others):
    """Each model gets a row right with a chance that depends on the row. The weaker baselines lose `others` of it."""
    chance, words = numpy.random.default_rng(0), collections.Counter()
    for _ in range(500):
        ease = chance.beta(1.4, 0.6, rows)
        tuned, *baselines = (
            {"exact_match": (chance.random(rows) < ease * (1 - lost)).astype(float).tolist()}
            for lost in (0, 0, others, 3 * others)
        )
        rivals = dict(zip(("original", "prompted", "commonest"), map(by_row, baselines), strict=True))
        words[decide.decide(by_row(tuned), rivals, ["exact_match"]).tuning] += 1
    print(words)
    assert words["helped"] <= 0.05 * 500 and words["unclear"] > 400


def customers(chance, count, gain, metric="exact_match"):
    """Two models' scores on about 200 rows. Each model suits some customers better, and customers differ in size."""
    sizes = numpy.maximum(1, chance.poisson(chance.gamma(2, 100 / count, count)))
    owners, sides = numpy.repeat(numpy.arange(count), sizes), []
    labels = chance.integers(4, size=len(owners))
    for accuracy in (0.7, 0.7 + gain):
        right = chance.random(len(owners)) < chance.beta(4 * accuracy, 4 * (1 - accuracy), count)[owners]
        rows = (
            Row(float(hit), classes=(str(label), str(label + 1 - hit)), cluster=f"customer {owner}")
            for hit, label, owner in zip(right, labels, owners, strict=True)
        )
        sides.append({metric: dict(enumerate(rows))})
    return sides


def unrelated(measures):
    return {name: {key: row._replace(cluster="") for key, row in rows.items()} for name, rows in measures.items()}


@pytest.mark.parametrize("count", [10, 40])
def test_with_related_rows_a_false_gain_stays_rare_and_a_real_one_is_found(count):
    chance = numpy.random.default_rng(0)
    equal = [customers(chance, count, 0) for _ in range(400)]

    def gains(pairs):
        return numpy.mean([compare.compare(*pair)[0].finding == "better" for pair in pairs])

    def coverage(models):
        intervals = [compare.interval_of("exact_match", list(model["exact_match"].values())) for model in models]
        return numpy.mean([low <= 0.7 <= high for low, high in intervals])

    models = [model for pair in equal for model in pair]
    covered, covered_by_row = coverage(models), coverage(map(unrelated, models))
    false, row_by_row = gains(equal), gains([map(unrelated, pair) for pair in equal])
    found = gains([customers(chance, count, 0.25) for _ in range(200)])
    print(f"{count} customers: {false:.1%} false gains ({row_by_row:.1%} by row), and {found:.1%} of real ones found")
    print(f"the interval covers the true score in {covered:.1%} ({covered_by_row:.1%} by row)")
    assert false <= 0.04 < row_by_row and found > 0.5 and covered > 0.92 > covered_by_row


@pytest.mark.parametrize("metric", ["exact_match", "macro_f1"])
def test_a_change_in_one_customers_rows_is_no_gain_but_is_a_drop(metric):
    def scores(wrong_customers):
        hits = [(at // 20, at % 4, at // 20 not in wrong_customers) for at in range(200)]
        rows = [
            Row(float(hit), classes=(str(label), str(label if hit else 9)), cluster=str(owner))
            for owner, label, hit in hits
        ]
        return {metric: dict(enumerate(rows))}

    [gain], [drop] = compare.compare(scores({0}), scores(())), compare.compare(scores(()), scores({0}))
    assert (gain.finding, drop.finding) == (None, "worse") and gain.interval[0] < 0 and gain.rows_needed > 200
    assert compare.compare(scores(range(8)), scores(()))[0].finding == "better"
    assert compare.compare(*map(unrelated, (scores({0}), scores(()))))[0].finding == "better"
