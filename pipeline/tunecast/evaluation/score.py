"""Scores a model's stored answers by the metrics. No model runs, so a new metric is cheap."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from pydantic import BaseModel

from tunecast.data.duplicates import duplicate_key_of
from tunecast.data.encode import Example, prompt_texts
from tunecast.data.thoughts import Thoughts
from tunecast.evaluation import breakdown, general
from tunecast.evaluation.answers import TOP, Answer, key_of
from tunecast.evaluation.compare import LOSS, MARGIN, Row, interval_of, mean, value_of
from tunecast.evaluation.eval_set import EvalSet, Reads
from tunecast.evaluation.figures import RowScore, exact_match, figures, row_score
from tunecast.evaluation.prompting import fair_reading
from tunecast.evaluation.reference import ReferenceRow
from tunecast.evaluation.scorers import Scorer
from tunecast.evaluation.task import Task
from tunecast.metrics import BUILT_IN
from tunecast.metrics.structured import calls_match
from tunecast.objectives.base import RowKind
from tunecast.outcome import Answers, Confusion, Degenerate, Figures
from tunecast.store.hashing import digest

F = TypeVar("F", bound=Figures)
Rows = Sequence[tuple[str, Example, Answer]]
"""Each row's identity, its example, and the model's answer."""


class Scores(BaseModel):
    """One candidate's scores on an eval set: for each row, and summed up as figures."""

    measures: dict[str, dict[str, Row]] = {}
    well_formed: dict[str, Row] = {}
    """Whether each answer is neither empty, endless nor repeating, where that is known."""
    figures: Figures = Figures()
    confusions: list[Confusion] = []
    rows: list[str] = []
    """Each row's identity, which is its key in `measures`."""
    leaked: list[bool] = []
    texts: list[str | None] = []
    right: list[bool | None] = []
    general_texts: list[str | None] = []
    effect: list[RowScore] = []
    """On a phase's rows, the scores against the model after the phase, with the model before it as the base."""
    unconstrained: "Scores | None" = None
    """For a file whose answers a schema constrained, its scores without that."""

    def add_to(self, rows: Sequence[Answers], name: str) -> None:
        """Add each answer and its task metrics to the report's rows, under the model's name."""
        add_texts(rows, name, self.texts)
        rights = self.right or itertools.repeat(None)
        for row, identity, leaked, right in zip(rows, self.rows, self.leaked, rights, strict=False):
            values = {metric: by_row[identity].value for metric, by_row in self.measures.items() if identity in by_row}
            if values.keys() - {LOSS}:
                row.scores[name] = values
            if right is not None:
                row.right[name] = right
            row.leaked = leaked

    def merged_into(self, fallback: F) -> F:
        """Return a copy of `fallback` with every figure that was measured here replaced."""
        measured = {name: value for name, value in self.figures if value != Figures.model_fields[name].default}
        if any(self.leaked):
            measured = {
                name: value for name, value in Figures() if name.startswith(("exact", "loss", "rows"))
            } | measured
        return fallback.model_copy(update=measured)


def add_texts(rows: Sequence[Answers], name: str, texts: Sequence[str | None]) -> None:
    """Add each answer that was generated to the report's rows, under the model's name."""
    for row, text in zip(rows, texts, strict=False):
        if text is not None:
            row.answers[name] = text


def reads_of(scorers: Sequence[Scorer]) -> Reads:
    """Return how much of each answer must be generated for all of these metrics."""
    return max((scorer.metric.reads for scorer in scorers), key=["match", "start", "whole"].index, default="match")


def score(
    eval_set: EvalSet,
    answers: Sequence[Answer],
    metrics: Sequence[Scorer],
    reference: Sequence[Answer] = (),
    base: Sequence[Answer] = (),
) -> Scores:
    """Score the answers to an eval set, leaving out the rows that leaked from training.

    `reference` and `base` are other models' answers, for the KL on general prompts and for a phase's effect.
    """
    examples = eval_set.examples()
    row_count = len(answers) - (len(general.EXCHANGES) if eval_set.general else 0)
    chat, task = eval_set.chat, Task.load(eval_set.task.path) if eval_set.task else Task()
    thoughts, leaks = Thoughts.of(chat), set(task.leaked)
    all_rows = list(zip(row_identities(examples, thoughts), examples, answers[:row_count], strict=False))
    scores = Scores(rows=[row[0] for row in all_rows], texts=[answer.text for *_, answer in all_rows])
    if eval_set.lenient:
        all_rows = [(row, example, _read_fairly(answer, example, task, thoughts)) for row, example, answer in all_rows]
    scores.leaked = [
        bool(leaks) and not leaks.isdisjoint([duplicate_key_of(example, chat), digest(example.prompt_ids)])
        for _, example, _ in all_rows
    ]
    left_out = set(itertools.compress(scores.rows, scores.leaked))
    # Right answers finish first, as they need no generation, so rows after an unfinished one would inflate the score.
    done = list(itertools.takewhile(lambda row: row[2].done, all_rows))
    measures = (
        _phase_measures(eval_set, thoughts, done, metrics)
        if eval_set.method
        else _task_measures(eval_set, thoughts, done, metrics)
    )
    losses = {
        row_id: Row(-sum(logprobs), len(logprobs))
        for row_id, _, answer in all_rows
        if (logprobs := answer.logprobs.answer)
    }
    if eval_set.row_kind is RowKind.ANSWERS:
        measures[LOSS] = losses
    clusters = {
        row_id: task.held_out_groups.get(duplicate_key_of(example, chat), "") if task.held_out_groups else ""
        for row_id, example, _ in all_rows
    }
    scores.measures = {
        name: {
            row_id: row._replace(cluster=clusters[row_id]) for row_id, row in by_row.items() if row_id not in left_out
        }
        for name, by_row in measures.items()
    }
    metric_names = [metric.name for metric in metrics]
    kept = [row for row in done if row[0] not in left_out]
    values = {name: value_of(name, by_row.values()) for name, by_row in scores.measures.items() if by_row}
    scores.figures = Figures(
        metrics={name: value for name, value in values.items() if eval_set.method or name in metric_names},
        **exact_match([answer.exact for *_, answer in kept]),
    )
    if task.held_out_groups and scores.figures.exact_match_interval:
        judged = [(row_id, answer.exact) for row_id, _, answer in kept if answer.exact is not None]
        matches = [Row(float(exact), cluster=clusters[row_id]) for row_id, exact in judged]
        scores.figures.exact_match_interval = interval_of("exact_match", matches)
    if kept_losses := [row for row_id, row in losses.items() if row_id not in left_out]:
        scores.figures.loss = mean(kept_losses)
    scores.figures.rows = len(kept_losses or kept)
    if not eval_set.method:
        _add_breakdown(scores, eval_set, task, thoughts, done, kept)
    if eval_set.general:
        scores.general_texts = [answer.text for answer in answers[row_count:]]
        forgotten = _scores_against_reference(reference[-len(general.EXCHANGES) :], answers[row_count:])
        scores.figures.general_kl = figures(forgotten).kl if forgotten else None
    elif base:
        scores.effect = _scores_against_reference(reference, answers, base)
    return scores


def _read_fairly(answer: Answer, example: Example, task: Task, thoughts: Thoughts) -> Answer:
    if answer.text is None or example.answer is None or answer.exact or example.calls:
        return answer
    expected = thoughts.answer(example.answer)
    text = fair_reading(thoughts.answer(answer.text), expected, task)
    return answer.model_copy(update={"text": text, "exact": text == expected.strip()})


def row_identities(examples: Sequence[Example], thoughts: Thoughts) -> list[str]:
    """Return an identity for each row. Equal rows are numbered.

    It is a hash of the text, so that a row keeps its identity in any order, prompt and tokenizer.
    """
    seen = collections.defaultdict[str, Iterator[int]](itertools.count)
    keys = (
        digest([prompt_texts(example.messages), thoughts.answer(example.answer)])
        if example.messages and example.answer
        else key_of(example)
        for example in examples
    )
    return [f"{key[:16]}-{next(seen[key])}" for key in keys]


def _add_breakdown(scores: Scores, eval_set: EvalSet, task: Task, thoughts: Thoughts, done: Rows, kept: Rows) -> None:
    """Add to `scores` which answers are well formed and right, the figures by label and field, and the confusions."""

    def pair(example: Example, answer: Answer) -> tuple[str, str]:
        return thoughts.answer(example.answer or ""), thoughts.answer(answer.text or "")

    written = [row for row in done if row[2].text is not None]
    flaws = {
        row_id: breakdown.flaw(example, answer, pair(example, answer)[1], eval_set.max_tokens)
        for row_id, example, answer in written
    }
    scores.well_formed = {row: Row(float(not flaw)) for row, flaw in flaws.items() if flaw is not None}
    if scores.well_formed and eval_set.shown == "short":
        counts = collections.Counter(filter(None, flaws.values()))
        scores.figures.degenerate = Degenerate(answers=len(scores.well_formed), **counts)
    by_text = next((BUILT_IN[name].score for name in task.metrics if name in ("set_f1", "final_number")), None)
    for _, example, answer in done if task.tells_right_from_wrong else ():
        right = answer.exact
        if right is False and answer.text and by_text:
            expected, text = pair(example, answer)
            right = by_text(text, example.model_copy(update={"answer": expected})) == 1
        if right is False and answer.text and "json" in task.metrics:
            right = breakdown.is_wholly_right(*pair(example, answer))
        scores.right.append(calls_match(answer.text or "", example) if "tool_call" in task.metrics else right)
    if calls := [calls_match(answer.text or "", example) for _, example, answer in kept if example.calls]:
        scores.figures.calls_right = sum(calls) / len(calls)
    answered = [row[1:] for row in kept if row[1].answer is not None]
    # A wrong answer that was cut short for people to read would pass for an invented one.
    has_full_answers = eval_set.shown == "short" or eval_set.reads == "whole"
    if answered and has_full_answers and all(answer.text is not None for _, answer in answered):
        pairs = list(itertools.starmap(pair, answered))
        scores.figures = scores.figures.model_copy(update=breakdown.figures(task, pairs))
        scores.confusions = breakdown.confusions(task, pairs) if task.has_one_right_answer else []


def _task_measures(
    eval_set: EvalSet, thoughts: Thoughts, rows: Rows, scorers: Sequence[Scorer]
) -> dict[str, dict[str, Row]]:
    """Score the rows that have an expected answer by each metric."""
    answered, chat, measures = [row for row in rows if row[1].answer is not None], eval_set.chat, {}

    def text_for_metric(text: str | None, scorer: Scorer) -> str:
        text = scorer.text_to_score(text or "", thoughts)
        # Both answers are cut alike, so that long prose need not be generated to its end.
        ids = chat.encode_continuation(text) if scorer.metric.reads == "start" else []
        return chat.decode(ids[: eval_set.max_tokens]) if len(ids) > eval_set.max_tokens else text

    for scorer in (scorer for scorer in scorers if scorer.name != LOSS):
        if scorer.metric.reads == "match":
            scored = [Row(float(bool(answer.exact))) for *_, answer in answered]
        else:
            examples = [
                row.model_copy(update={"answer": text_for_metric(row.answer, scorer)}) for _, row, _ in answered
            ]
            texts = [text_for_metric(answer.text, scorer) for *_, answer in answered]
            lower = not scorer.metric.higher_is_better or scorer.lower_is_better
            scored = [Row(value, lower_is_better=lower) for value in scorer.scores(texts, examples)]
            if scorer.metric.aggregate:
                classes = (
                    (digest(row.answer)[:8], digest(text)[:8]) for row, text in zip(examples, texts, strict=True)
                )
                scored = [row._replace(classes=pair) for row, pair in zip(scored, classes, strict=True)]
        measures[scorer.name] = dict(zip((row[0] for row in answered), scored, strict=True))
    return measures


def _phase_measures(
    eval_set: EvalSet, thoughts: Thoughts, rows: Rows, metrics: Sequence[Scorer]
) -> dict[str, dict[str, Row]]:
    """Score a phase's rows by preference, margin or reward.

    The first measure decides the outcome. For pairs that is `preferred`, since a margin can grow while no choice
    changes.
    """
    row_ids, logprobs = [row[0] for row in rows], [answer.logprobs.answer for *_, answer in rows]
    if eval_set.row_kind is RowKind.PAIRS:
        margins = {
            row_ids[index]: sum(logprobs[index]) - sum(logprobs[index + 1]) for index in range(0, len(rows) - 1, 2)
        }
        preferred = {row: Row(float(margin > 0)) for row, margin in margins.items()}
        return {"preferred": preferred, MARGIN: {row: Row(margin) for row, margin in margins.items()}}
    if eval_set.row_kind is RowKind.MARKED:
        # The margin is the good answers' mean minus the bad ones'. It needs both kinds: with bad answers alone, a model
        # could improve it by making every answer unlikely.
        marked = list(zip(row_ids, logprobs, (item["good"] for item in eval_set.items()), strict=False))
        signed = {
            row: Row(sum(answer_logprobs) / len(answer_logprobs) * (1 if good else -1), 1, int(good))
            for row, answer_logprobs, good in marked
        }
        return {MARGIN: signed if len({good for *_, good in marked}) > 1 else {}}
    if not metrics:
        return {}
    [reward] = metrics
    examples = [reward.row_to_score(example, thoughts) for _, example, _ in rows]
    rewards = reward.scores([reward.text_to_score(answer.text or "", thoughts) for *_, answer in rows], examples)
    return {"reward": dict(zip(row_ids, map(Row, rewards), strict=True))}


def _scores_against_reference(
    reference: Sequence[Answer], answers: Sequence[Answer], base: Sequence[Answer] = ()
) -> list[RowScore]:
    """Score each answer against the reference's answer, on the reference's top tokens."""
    scores = []
    for row_answers in zip(reference, base or reference, answers, strict=False):
        if all(answer.logprobs.top_ids for answer in row_answers):
            top_ids = [ids[:TOP] for ids in row_answers[0].logprobs.top_ids]
            reference_logprobs, base_logprobs, logprobs = (answer.logprobs.at(top_ids) for answer in row_answers)
            scores.append(
                row_score(
                    ReferenceRow.of(Example(prompt="", prompt_ids=[]), reference_logprobs, base_logprobs), logprobs
                )
            )
    return scores
