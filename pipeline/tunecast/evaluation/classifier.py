"""What needs no language model: TF-IDF, with a linear classifier or the nearest row."""

from collections.abc import Sequence
from typing import Any

import numpy
from scipy import sparse
from sklearn import feature_extraction, linear_model, pipeline

FOLDS = 3
MOST_FEATURES = 2**16
CHARACTERS = 8e6
"""Read for runs of characters, and five times as many for words. Past that, each prompt gives only its start."""
WORK = 1e9
"""Labels times non-zero features in one pass. A fit takes a sample of its rows to stay under it."""
AT_ONCE = 256


def features(known: Sequence[str], *others: Sequence[str]) -> list[Any]:
    """Word pairs, and runs of characters, which also serve languages that put no spaces between words."""

    def tfidf(characters: float, **options: Any) -> Any:
        longest = max(60, int(characters / len(known)))
        return feature_extraction.text.TfidfVectorizer(
            preprocessor=lambda text: text[:longest].casefold(),
            sublinear_tf=True,
            max_features=MOST_FEATURES,
            dtype=numpy.float32,
            **options,
        )

    vectorizer = pipeline.make_union(
        tfidf(5 * CHARACTERS, ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]|^"),
        tfidf(CHARACTERS, analyzer="char_wb", ngram_range=(2, 4)),
    )
    return [sparse.csr_matrix(each) for each in (vectorizer.fit_transform(known), *map(vectorizer.transform, others))]


def _margins(known: Any, labels: Any, asked: Any, count: int, updates: float = 1e5) -> Any:
    """Of a linear SVM for each of `count` labels. One that it never saw gets the lowest."""
    kept = numpy.random.RandomState(0).permutation(len(labels))[: int(len(labels) * WORK / count / (known.nnz + 1))]
    known, labels, found = known[kept], labels[kept], numpy.full((asked.shape[0], count), -2, numpy.float32)
    if len(set(labels)) == 1:
        found[:, labels[0]] = 1
        return found
    passes = int(numpy.clip(updates / len(labels), 4, 50))
    model = linear_model.SGDClassifier(alpha=0.5 / len(labels), max_iter=passes, tol=None, random_state=0, n_jobs=-1)
    margins = model.fit(known, labels).decision_function(asked)
    found[:, model.classes_] = margins if margins.ndim == 2 else numpy.stack([-margins, margins], 1)
    return found


def classify(prompts: Sequence[str], answers: Sequence[str], asked: Sequence[str]) -> list[int]:
    """For each of `asked`, a row that has the predicted answer."""
    _, first, labels = numpy.unique(numpy.array(answers, object), return_index=True, return_inverse=True)
    known, new = features(prompts, asked)
    return list(first[_margins(known, labels, new, len(first)).argmax(1)])


def nearest(prompts: Sequence[str], asked: Sequence[str]) -> list[int]:
    known, new = features(prompts, asked)
    parts = (new[start : start + AT_ONCE] for start in range(0, len(asked), AT_ONCE))
    return [row for part in parts for row in (part @ known.T).toarray().argmax(1)]


def out_of_fold(known: Any, labels: Any, twins: Sequence[str]) -> Any:
    """Each row's margin for each label, from a classifier that saw neither the row nor its twins."""
    folds = numpy.array([int(twin, 16) % FOLDS for twin in twins])
    found = numpy.zeros((len(labels), labels.max() + 1), numpy.float32)
    for fold in set(folds) if len(set(folds)) > 1 else ():
        inside = folds == fold
        found[inside] = _margins(known[~inside], labels[~inside], known[inside], found.shape[1], 5e4)
    return found
