import pytest

from tunecast.data.encode import Example
from tunecast.evaluation import metrics


def example(answer, **more):
    return Example(prompt="", prompt_ids=[], answer=answer, **more)


@pytest.mark.parametrize(
    "answers, chosen",
    [
        (["card_arrival", "top up failed", "退款"], ["exact_match"]),
        (['{"team": "a"}', '{"team": "b", "urgent": true}'], ["json", "json_fields"]),
        (["Your parcel left our store today.", "We are sorry that the screen is broken."], ["chrf"]),
        (["包裹今天已经从我们的仓库发出了", "很抱歉您的屏幕在运输途中损坏了"], ["chrf"]),
        ([None, None], []),
    ],
)
def test_with_none_set_the_metric_suits_the_answers(answers, chosen):
    assert metrics.suited_to([example(answer) for answer in answers]) == chosen


def test_rows_with_calls_are_judged_by_their_calls():
    assert metrics.suited_to([example("{}", calls=[{"name": "f", "arguments": {}}]), example("No.")]) == ["tool_call"]


@pytest.mark.parametrize(
    "metric, answer, score",
    [
        ("json", '{"a": 1', 0),
        ("json", "7", 0),
        ("json", "[]", 1),
        ("json_fields", '{"b":{"c":[true]},"a":1.0}', 1),
        ("json_fields", '{"a": 1, "b": {"c": [1]}}', 1 / 2),
        ("json_fields", '{"a": 1, "b": {"c": [true]}, "d": 0}', 2 / 3),
        ("chrf", '{"a": 1, "b": {"c": [true]}}', 1),
        ("chrf", "zzz", 0),
    ],
)
def test_scores(metric, answer, score):
    assert metrics.Metric(metric).scores([answer], [example('{"a": 1, "b": {"c": [true]}}')]) == [pytest.approx(score)]
