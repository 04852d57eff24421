"""The evaluator on a model whose every prediction is known."""

import json
import random
import types
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import planted, tiny

import tunecast
from tunecast.data.duplicates import duplicate_key_of
from tunecast.data.encode import Example
from tunecast.evaluation import compare
from tunecast.evaluation.answers import Logprobs, Query
from tunecast.evaluation.eval_set import EvalSet
from tunecast.evaluation.evaluate import OutOfTime, evaluate
from tunecast.evaluation.score import Scores, reads_of, score
from tunecast.evaluation.scorers import Scorer
from tunecast.evaluation.task import Task
from tunecast.store.artifacts import Store
from tunecast.store.content import Content
from tunecast.tokenizer.chat import Chat
from tunecast.verdict import decide

STOP = 2


class Scripted:
    """It gives each prompt one answer, has time for `budget` requests, and rounds its log-probabilities by `noise`."""

    slow, stops = False, {STOP}

    def __init__(self, chat, answers, budget=10**9, noise=0):
        self.decode, self.answers, self.budget, self.noise, self.asked = chat.decode, answers, budget, noise, 0

    def next_token(self, ids):
        own = self.answers[ids[0]]
        return own[len(ids) - 1] if ids[1:] == own[: len(ids) - 1] != own else STOP

    def spend(self):
        if (asked := self.asked + 1) > self.budget:
            raise OutOfTime
        self.asked = asked

    def logprobs(self, queries):
        for each in queries:
            self.spend()
            starts = [each.example.prompt_ids + each.target_ids[:at] for at in range(len(each.target_ids))]
            own = [-(zlib.crc32(repr(ids).encode()) % 500) / 100 - self.noise for ids in starts]
            yield Logprobs(top=list(map(self.next_token, starts)), answer=own)

    def generate(self, prompts, limits):
        for prompt, limit in zip(prompts, limits, strict=True):
            self.spend()
            written = []
            while len(written) < limit and STOP not in written:
                written.append(self.next_token(prompt + written))
            yield written


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """Rows whose answers grow longer, and a model that gets some right, some right in other tokens, and some wrong."""
    folder, chance = tmp_path_factory.mktemp("task"), random.Random(0)
    chat, rows, answers = Chat.load(tiny.write_tokenizer(folder)), [], {}
    for at in range(200):
        text = " ".join(chance.choices(tiny.THINGS, k=1 + at // 25))
        rows.append(Example(prompt="", prompt_ids=[at], answer=text, answer_ids=[*chat.encode(text), STOP]))
        by_letter = [token for letter in text for token in chat.encode(letter)]
        answers[at] = [
            *chance.choice([chat.encode(text), by_letter, chat.encode(f"{text} too"), chat.encode("no")]),
            STOP,
        ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(each.model_dump()) + "\n" for each in rows))

    def scores(names, samples=200, known=(), **backend):
        metrics = list(map(Scorer, names))
        eval_set = EvalSet(
            Content("", folder), Content("", folder / "rows.jsonl"), samples, (STOP,), 128, reads_of(metrics)
        )
        model = Scripted(chat, answers, **backend)
        found = evaluate(model, eval_set.queries(eval_set.examples(), chat), known)
        return score(eval_set, found, metrics), found, model.asked

    scores.right = [chat.decode(answers[at][:-1]) == row.answer for at, row in enumerate(rows)]
    return scores


SIDE = st.fixed_dictionaries(
    {"samples": st.integers(0, 200), "budget": st.integers(0, 500), "noise": st.floats(0, 1e-4)}
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([[], ["exact_match"], ["json", "exact_match"]]), SIDE, SIDE)
def test_a_model_against_itself_is_never_helped_hurt_or_degraded_for_any_budgets_and_row_counts(
    task, names, one, other
):
    found = compare.compare(task(names, **one)[0].measures, task(names, **other)[0].measures)
    assert decide.outcome_of(found, names) in ("unclear", "unmeasured") and not compare.dropped(found)
    assert all(each.after == pytest.approx(each.before, abs=2e-4) for each in found)


def test_exact_match_is_the_same_however_much_is_generated_and_right_answers_are_not(task):
    short, first, asked = task(["exact_match"])
    _, whole, more = task(["exact_match", "json"])
    assert [each.exact for each in first] == [each.exact for each in whole] == task.right
    assert 0.3 < short.figures.exact_match < 0.7
    assert asked > 200 and more < 200 + 0.85 * 200


def test_known_answers_are_not_asked_again(task):
    scores, answers, asked = task(["chrf"])
    _, stopped, before = task(["chrf"], budget=230)
    resumed, _, after = task(["chrf"], known=stopped)
    assert (resumed, before + after) == (scores, asked) and task(["exact_match"], known=answers)[2] == 0


def test_prompts_with_no_answer_keep_the_scores_that_there_was_time_for():
    chat = types.SimpleNamespace(decode=str)
    queries = [Query(Example(prompt="", prompt_ids=[at]), [], 8, 8, top_k=20) for at in range(100)]
    found = evaluate(Scripted(chat, dict.fromkeys(range(100), [5, STOP]), budget=99), queries)
    assert sum(bool(each.logprobs.answer) for each in found) == 48


def test_the_scores_of_one_customers_rows_count_as_related(tmp_path):
    chat = Chat.load(tiny.write_tokenizer(tmp_path))
    answer = {"prompt": "", "answer": "wait", "answer_ids": [*chat.encode("wait"), STOP]}
    rows = [
        Example(messages=[{"role": "user", "content": text}], prompt_ids=[at], **answer)
        for at, (text, _) in enumerate(tiny.ROWS[:100])
    ]
    tiny.write_lines(tmp_path / "rows.jsonl", [row.model_dump() for row in rows])
    written = {at: [*chat.encode("wait" if at < 70 else "no"), STOP] for at in range(100)}

    def width(groups):
        (tmp_path / "task.json").write_text(Task(held_out_groups=groups).model_dump_json())
        tokenizer, held_out, task = (Content("", tmp_path / name) for name in ("", "rows.jsonl", "task.json"))
        eval_set = EvalSet(tokenizer, held_out, 100, (STOP,), 128, task=task)
        answers = evaluate(Scripted(chat, written), eval_set.queries(rows, chat))
        scores = Scores.model_validate_json(score(eval_set, answers, [Scorer("exact_match")]).model_dump_json())
        low, high = compare.interval_of("exact_match", list(scores.measures["exact_match"].values()))
        assert scores.figures.exact_match == 0.7 and scores.figures.exact_match_interval == (low, high)
        return high - low

    assert width({duplicate_key_of(row, chat): str(at // 10) for at, row in enumerate(rows)}) > 3 * width({})


@pytest.mark.promise
def test_the_answer_is_scored_and_not_the_thought(model, tmp_path):
    """The model writes another thought than the held-out rows have."""
    turns = (
        [{"role": "user", "content": text}, {"role": "assistant", "content": label, "reasoning_content": "My card"}]
        for text, label in tiny.ROWS
    )
    job = tiny.write_config(tmp_path, model, data={"prompt": None, "response": None})
    tunecast.run(job, train=[{"messages": messages} for messages in turns], until="data")
    eval_set = planted.held_out_set()
    rows, chat = eval_set.examples(), eval_set.chat
    rows = [row.model_copy(update={"prompt_ids": [at]}) for at, row in enumerate(rows)]
    written = {at: [*chat.encode(row.answer.replace("My card", "The order")), STOP] for at, row in enumerate(rows)}

    def scores(answers):
        return score(eval_set, evaluate(Scripted(chat, answers), eval_set.queries(rows, chat)), [Scorer("exact_match")])

    tuned, original = scores(written), scores(dict.fromkeys(written, [*chat.encode("no"), STOP]))
    assert decide.decide(tuned.measures, {"original": original.measures}, ["exact_match"]).tuning == "helped"
    assert tuned.figures.metrics["exact_match"] == 1 and "The order" in tuned.texts[0].partition("</think>")[0]
    assert "</think>" in tuned.texts[0] and not Store().all("audit")[0].manifest.facts["has_schema"]
