"""Finds labels that are probably wrong, by confident learning (Northcutt, Jiang and Chuang, 2021)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from scipy import optimize, special

from tunecast.evaluation import classifier

LIKELIER = 10
"""Another label must be this many times as likely as the row's own."""
STRAY = 0.02
"""The share of labels that calibration takes to be random, so that wrong ones do not flatten every probability."""
ROWS_TO_CALIBRATE = 5000
HARDLY_LEARNS, SURELY_LEARNS = 2.5, 3.5
FEWEST_TO_TELL = 100
"""With fewer rows, a classifier that learns nothing says little about the labels."""


class Suspects(NamedTuple):
    likelier: dict[int, str]
    """By row, the label that it more likely has, the surest first."""
    unlearnable: bool = False


def find(features: Any, given: Sequence[str], twins: Sequence[str]) -> Suspects:
    names, labels = numpy.unique(numpy.array(given, object), return_inverse=True)
    margins, rows = classifier.out_of_fold(features, labels, twins), numpy.arange(len(labels))
    predicted, sizes = margins.argmax(1), numpy.bincount(labels)
    if (skill := _standard_errors_over_chance(predicted, labels, sizes)) < SURELY_LEARNS:
        return Suspects({}, skill < HARDLY_LEARNS and len(names) > 1 and len(labels) >= FEWEST_TO_TELL)
    chances = special.softmax(_sharpness(margins, labels) * margins, 1)
    own = chances[rows, labels]
    confident = chances >= numpy.bincount(labels, own) / sizes
    wrong = confident.any(1) & (numpy.where(confident, chances, 0).argmax(1) != labels)
    lowest = numpy.argsort(own, kind="stable")[: wrong.sum()]
    return Suspects({int(row): names[predicted[row]] for row in lowest if chances[row].max() > LIKELIER * own[row]})


def _standard_errors_over_chance(predicted: Any, labels: Any, sizes: Any) -> float:
    """Of the mean recall, so that a rare label that can be told counts as much as a common one."""
    by_chance = numpy.bincount(predicted, minlength=len(sizes)) / len(labels)
    gain = (numpy.bincount(labels, predicted == labels) / sizes - by_chance).sum()
    return float(gain / max(1e-9, numpy.sqrt((by_chance * (1 - by_chance) / sizes).sum())))


def _sharpness(margins: Any, labels: Any) -> float:
    """The factor that turns margins into the likeliest logits."""
    some = slice(None, None, max(1, len(labels) // ROWS_TO_CALIBRATE))
    margins, labels = margins[some], labels[some]

    def loss(factor: float) -> float:
        own = special.log_softmax(factor * margins, 1)[numpy.arange(len(labels)), labels]
        return float(-numpy.logaddexp(own, numpy.log(STRAY / margins.shape[1])).mean())

    return float(optimize.minimize_scalar(loss, bounds=(0.1, 8), method="bounded", options={"xatol": 0.1}).x)
