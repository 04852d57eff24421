"""Scores a model's answers by the metrics. No model is asked, so a new metric is cheap."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from pydantic import BaseModel

from tunecast.data.encode import Example
from tunecast.evaluation import general
from tunecast.evaluation.answers import TOP, Answer, key_of
from tunecast.evaluation.compare import LOSS, MARGIN, Row, mean
from tunecast.evaluation.eval_set import PAIRED, EvalSet, Reads
from tunecast.evaluation.figures import RowScore, exact_match, figures, row_score
from tunecast.evaluation.metrics import Metric
from tunecast.evaluation.reference import ReferenceRow
from tunecast.outcome import Figures
from tunecast.tokenizer.chat import Chat

F = TypeVar("F", bound=Figures)
Rows = Sequence[tuple[str, Example, Answer]]


class Scores(BaseModel):
    measures: dict[str, dict[str, Row]] = {}
    figures: Figures = Figures()
    texts: list[str | None] = []
    exact: list[bool | None] = []
    general_texts: list[str | None] = []
    effect: list[RowScore] = []
    """On a phase's rows: against the model after the phase, with the model before it as the base."""

    def over(self, others: F) -> F:
        """Those figures, with these in their place wherever they were measured."""
        return others.model_copy(update=self.figures.model_dump(exclude_defaults=True))


def reads_of(metrics: Sequence[Metric]) -> Reads:
    names = {metric.name for metric in metrics} - {"exact_match", LOSS}
    return "start" if names == {"chrf"} else "whole" if names else "match"


def score(
    eval_set: EvalSet,
    answers: Sequence[Answer],
    metrics: Sequence[Metric],
    reference: Sequence[Answer] = (),
    base: Sequence[Answer] = (),
) -> Scores:
    """`reference` and `base` are other models' answers, for the KL on general prompts and for a phase's effect."""
    examples, count = eval_set.examples(), len(answers) - (len(general.EXCHANGES) if eval_set.general else 0)
    rows = list(zip(_identities(examples), examples, answers[:count], strict=False))
    # Right answers are known without generating, so those after the first that is missing would flatter a model.
    done = list(itertools.takewhile(lambda row: row[2].done, rows))
    measures = _of_phase(eval_set, done, metrics) if eval_set.method else _of_task(eval_set, done, metrics)
    losses = {row: Row(-sum(own), len(own)) for row, _, each in rows if (own := each.logprobs.answer)}
    if eval_set.method in (None, "sft"):
        measures[LOSS] = losses
    asked = [metric.name for metric in metrics]
    shown = {name: mean(own.values()) for name, own in measures.items() if own and (eval_set.method or name in asked)}
    found = Scores(measures=measures, texts=[each.text for *_, each in rows], exact=[each.exact for *_, each in done])
    found.figures = Figures(metrics=shown, **exact_match(found.exact))
    if losses:
        found.figures.loss, found.figures.rows = mean(losses.values()), len(losses)
    if eval_set.general:
        found.general_texts = [each.text for each in answers[count:]]
        forgotten = _against(reference[-len(general.EXCHANGES) :], answers[count:])
        found.figures.general_kl = figures(forgotten).kl if forgotten else None
    elif base:
        found.effect = _against(reference, answers, base)
    return found


def _identities(examples: Sequence[Example]) -> list[str]:
    """By content, so that a row is the same one in any order. Equal rows are numbered."""
    seen = collections.defaultdict[str, Iterator[int]](itertools.count)
    return [f"{key}-{next(seen[key])}" for key in map(key_of, examples)]


def _of_task(eval_set: EvalSet, rows: Rows, metrics: Sequence[Metric]) -> dict[str, dict[str, Row]]:
    answered = [row for row in rows if row[1].answer is not None]
    found = {}
    for metric in metrics:
        texts, examples = [each.text or "" for *_, each in answered], [example for _, example, _ in answered]
        if metric.name == "chrf":
            texts, examples = _openings(eval_set, answered)
        if metric.name != LOSS:
            exact = [float(bool(each.exact)) for *_, each in answered]
            values = exact if metric.name == "exact_match" else metric.scores(texts, examples)
            found[metric.name] = {row[0]: Row(value) for row, value in zip(answered, values, strict=True)}
    return found


def _openings(eval_set: EvalSet, rows: Rows) -> tuple[list[str], list[Example]]:
    """The first `max_tokens` of both answers, so that long prose need not be written to its end."""
    chat, limit = Chat.load(eval_set.tokenizer.path), eval_set.max_tokens

    def opening(text: str | None) -> str:
        ids = chat.encode_continuation(text or "")
        return chat.decode(ids[:limit]) if len(ids) > limit else text or ""

    cut = [example.model_copy(update={"answer": opening(example.answer)}) for _, example, _ in rows]
    return [opening(each.text) for *_, each in rows], cut


def _of_phase(eval_set: EvalSet, rows: Rows, metrics: Sequence[Metric]) -> dict[str, dict[str, Row]]:
    """The first measure decides. A margin can grow while no choice changes."""
    names, along = [row[0] for row in rows], [each.logprobs.answer for *_, each in rows]
    if eval_set.method in PAIRED:
        margins = {names[at]: sum(along[at]) - sum(along[at + 1]) for at in range(0, len(rows) - 1, 2)}
        preferred = {row: Row(float(each > 0)) for row, each in margins.items()}
        return {"preferred": preferred, MARGIN: {row: Row(each) for row, each in margins.items()}}
    if eval_set.method == "kto":
        # The good answers' mean less the bad ones'.
        marked = zip(names, along, (item["good"] for item in eval_set.items()), strict=False)
        return {
            MARGIN: {row: Row(sum(own) / len(own) * (1 if good else -1), 1, int(good)) for row, own, good in marked}
        }
    if not metrics:
        return {}
    rewards = metrics[0].scores([each.text or "" for *_, each in rows], [example for _, example, _ in rows])
    return {"reward": dict(zip(names, map(Row, rewards), strict=True))}


def _against(reference: Sequence[Answer], answers: Sequence[Answer], base: Sequence[Answer] = ()) -> list[RowScore]:
    found = []
    for three in zip(reference, base or reference, answers, strict=False):
        if all(each.logprobs.top_ids for each in three):
            top_ids = [ids[:TOP] for ids in three[0].logprobs.top_ids]
            ours, without, theirs = (each.logprobs.at(top_ids) for each in three)
            found.append(row_score(ReferenceRow.of(Example(prompt="", prompt_ids=[]), ours, without), theirs))
    return found
