"""`correct` writes new rows and a config, and changes nothing else."""

import csv
import json
from pathlib import Path

import pytest
from kit import programs, teachers, tiny

import tunecast
from tunecast.commands.correct import correct
from tunecast.config.load import load_config
from tunecast.data.decisions import Decision


def decide(job, *decisions):
    Path("decisions.jsonl").unlink(missing_ok=True)
    for each in decisions:
        Decision(*each).save(Path("decisions.jsonl"))
    return correct(job, "decisions.jsonl", None)[0]


def trained(config):
    return [each.trained[-1].removesuffix("<|im_end|>") for each in tunecast.preview(config, rows=None).samples]


def test_the_audits_table_with_a_column_of_decisions_mends_the_rows(tmp_path, model):
    job = tiny.write_config(tmp_path, model, data={"system": "null"}, gate={"metric": "exact_match", "max_drop": 0.1})
    (text, label), rest = tiny.ROWS[0], tiny.ROWS[1:]
    before = tiny.write_table(tmp_path / "train.csv", [(f"={text}", label.upper()), *rest, rest[0]]).read_bytes()
    assert programs.tunecast("audit", job, "-o", "found.csv")["ok"]
    head, *found = csv.reader(Path("found.csv").read_text(encoding="utf-8-sig").splitlines())
    words = {"duplicate": "Drop ", "rare_label": "correct"}
    tiny.write_table(Path("found.csv"), [[*row, words.get(row[0], "")] for row in found], [*head, "Decision"])
    reply = programs.tunecast("correct", job, "found.csv")
    assert trained(reply["config"]) == [label for _, label in tiny.ROWS] and Path("train.csv").read_bytes() == before
    old, new = (load_config(each, ["data.train=x.csv"]) for each in (job, reply["config"]))
    assert old == new


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Is 3 odd?", "answer": 3, "id": 3},
        {"messages": [{"role": "user", "content": "Say 3"}, {"role": "assistant", "content": "3"}], "id": "3"},
        {"conversations": [{"from": "human", "value": "3"}, {"from": "gpt", "value": "3"}]},
    ],
)
def test_the_answer_is_replaced_in_any_shape_and_every_other_field_stays(tmp_path, model, row):
    job = tiny.write_config(tmp_path, model, data={"train": "rows.jsonl", "prompt": None, "response": None})
    Path("rows.jsonl").write_text(json.dumps(row) + '\n{"question": "Price?", "answer": 1.10}\n"no row"\n')
    assert trained(decide(job, ("rows.jsonl", 1, "", "correct", "four"))) == ["four", "1.10"]
    first, _, last = Path("corrections/tiny-v2.jsonl").read_text().splitlines()
    assert first.count("3") == json.dumps(row).count("3") - 1 and last == '"no row"'


def test_held_out_rows_get_a_file_of_their_own_and_the_training_rows_none(tmp_path, model):
    job = tiny.write_config(tmp_path, model, data={"eval": "test.csv"})
    tiny.split(tmp_path, 5)
    data = load_config(decide(job, ("test.csv", 2, "", "drop"), ("train.csv", 2, "", "accept"))).data
    assert [Path(each.path).name for each in (*data.train, *data.eval)] == ["train.csv", "tiny-v2-eval.jsonl"]
    assert tunecast.preview("tiny-v2.yaml").held_out == len(tiny.ROWS[::5]) - 1


@pytest.mark.parametrize(
    "decision, response, said",
    [
        (("train.csv", 2, "Another prompt", "drop"), "{label}", "no such row as train.csv line 2"),
        (("train.csv", 2, "", "drop", "", "Another answer"), "{label}", "no such row"),
        (("train.csv", 2, "", "keep"), "{label}", "accept, correct or drop, not 'keep'"),
        (("train.csv", 2, "", "correct"), "{label}", "give its answer"),
        (("train.csv", 2, "", "accept"), "{label}", "nothing to write"),
        (("train.csv", 2, "", "correct", "x"), "{label}: {text}!", "can only be dropped"),
        (("train.csv", 2, "", "correct", "x"), '{"do": "{label}"}', "the whole object"),
    ],
)
def test_a_decision_that_cannot_be_followed_is_named_and_nothing_is_written(tmp_path, model, decision, response, said):
    with pytest.raises(tunecast.InputError, match=said):
        decide(tiny.write_config(tmp_path, model, data={"response": response}), decision)
    assert not list(tmp_path.rglob("*-v2*"))


def test_a_teachers_corrected_rows_stay_model_labelled_and_it_is_asked_no_more(tmp_path, model):
    with teachers.serving() as server:
        tunecast.teach(job := teachers.write_config(tmp_path, model, server.url))
    config = decide(job, ("model-labelled.jsonl", 1, tiny.ROWS[0][0], "correct", "other"))
    assert trained(config)[:2] == ["other", tiny.ROWS[1][1]] and not load_config(config).makes_rows
    assert Path("corrections/tiny-v2.jsonl").read_text().count("model_labelled_by") == len(tiny.ROWS)


def test_decisions_on_a_teachers_first_rows_hold_when_it_makes_more(tmp_path, model):
    with teachers.serving() as server:
        tunecast.teach(job := teachers.write_config(tmp_path, model, server.url), ["teacher.rows=5"], output="5.jsonl")
        tunecast.teach(job)
    asked = json.loads(Path("5.jsonl").read_text().splitlines()[4])["messages"][0]["content"]
    config = decide(job, ("model-labelled.jsonl", 5, asked, "correct", "other"))
    assert asked != tiny.ROWS[4][0]
    assert trained(config) == ["other" if text == asked else label for text, label in tiny.ROWS]
