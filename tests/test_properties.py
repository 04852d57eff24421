"""Properties of the parsers and writers that are ours. The examples are the same in every run."""

import contextlib
import csv
import gzip
import io
import json
from pathlib import Path

import gguf
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kit import tiny
from tokenizers import Tokenizer

import tunecast
from tunecast.config.load import load_config, setting_names
from tunecast.config.schema import Config
from tunecast.data.columns import BadRow
from tunecast.data.readers import files
from tunecast.data.shapes import Columns, Shapes
from tunecast.errors import InputError
from tunecast.llamacpp import header as headers
from tunecast.sources.tables import DataFile
from tunecast.store.content import Content
from tunecast.tokenizer.chat import Chat

pytestmark = pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.full)])
WORDS = "messages conversations role content from value user assistant tool tool_calls function name arguments".split()  # noqa: SIM905
WORDS += "prompt completion instruction output history tools text type weight system parameters".split()  # noqa: SIM905
WORD = st.sampled_from(WORDS)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORD | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORD, inner, max_size=4),
    max_leaves=12,
)


def holds(count, *strategies):
    quiet = settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return lambda check: quiet(given(st.tuples(*strategies))(lambda values: check(*values)))()


def damaged(sound):
    """Bytes with a stretch replaced."""
    places = st.tuples(st.integers(0, len(sound)), st.integers(0, 8), st.binary(max_size=8))
    return places.map(lambda cut: sound[: cut[0]] + cut[2] + sound[cut[0] + cut[1] :])


def rows_of(content, ending):
    Path("rows").write_bytes(content)
    source = DataFile(Content("", Path("rows")), ending, None, "rows")
    return [row for _, row in files.read(source, lambda names: {"text", "label"} <= set(names))]


def test_a_header_reads_back_the_same_here_and_in_the_gguf_package(count):
    plain = [st.text(), st.integers(0, 2**31 - 1), st.floats(width=32, allow_nan=False)]
    fields = st.one_of(st.booleans(), *plain, *(st.lists(each, min_size=1, max_size=4) for each in plain))
    shapes = st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple), min_size=1, max_size=3)

    @holds(count, st.dictionaries(st.text("abc.", min_size=1), fields, max_size=5), shapes)
    def _(values, shapes):
        tensors = [headers.Tensor(f"t{at}", shape, 0, 0) for at, shape in enumerate(shapes)]
        tensors = [headers.Tensor(each.name, each.shape, 0, 4 * each.count) for each in tensors]
        headers.write(written := headers.Header({}, tensors).changed(values), path := Path("a.gguf"))
        ours, theirs = headers.read(path), gguf.GGUFReader(path)
        assert ours.fields == written.fields and {key: theirs.fields[key].contents() for key in values} == values
        assert [(each.shape, each.start, each.size) for each in ours.tensors] == [
            (tuple(each.shape), each.data_offset, each.n_bytes) for each in theirs.tensors
        ]


def test_a_damaged_header_gives_a_header_or_a_named_error(count):
    values = {"general.alignment": 32, "split.count": 1, "a": ["b", "c"], "d": [0.5]}
    headers.write(headers.Header({}, [headers.Tensor("t", (8, 2), 0, 64)]).changed(values), path := Path("a.gguf"))

    @holds(count, damaged(path.read_bytes()))
    def _(content):
        path.write_bytes(content)
        with contextlib.suppress(InputError, headers.Damaged):
            assert all(each.start + each.size <= len(content) for each in headers.read(path).tensors)


def test_the_pinned_tokenizer_gives_the_ids_of_its_source(count, model, tmp_path):
    pinned = Chat.load(tunecast.run(tiny.write_config(tmp_path, model), until="tokenizer").stages[0].path / "tokenizer")
    source = Tokenizer.from_file(str(model / "tokenizer.json"))

    @holds(count, st.lists(st.text() | st.sampled_from([*tiny.SPECIAL, *tiny.THINGS, " ", "\n\n"])).map("".join))
    def _(text):
        assert pinned.encode(text) == source.encode(text).ids and pinned.decode(pinned.encode(text)) == text


def test_a_table_reads_back_as_it_was_saved(count):
    cell = st.text(st.characters(codec="utf-8", exclude_characters="\0\r") | st.sampled_from('",;\t\n '), max_size=9)

    @holds(
        count,
        st.lists(st.tuples(cell, cell), max_size=4),
        st.sampled_from(",;\t"),
        st.sampled_from(["utf-8", "utf-8-sig"]),
    )
    def _(rows, delimiter, encoding):
        csv.writer(saved := io.StringIO(), delimiter=delimiter).writerows([("text", "label"), *rows])
        wanted = [{"text": text, "label": label} for text, label in rows if (text + label).strip()]
        assert rows_of(saved.getvalue().encode(encoding), ".csv") == wanted


def test_any_bytes_give_rows_or_an_input_error(count):
    sound = [b'text,label\n"a\nb",c\n', b'{"text": "a"}\n{"text": [1.5]}\n', b'{"data": [{"a": 1},\n{"a": 2}]}']
    contents = st.one_of(st.binary(), *map(damaged, [*sound, gzip.compress(sound[0], mtime=0)]))
    endings = ".csv .tsv .json .jsonl .txt .parquet .xlsx .csv.gz .jsonl.xz .csv.bz2 .zip".split()  # noqa: SIM905

    @holds(count, contents, st.sampled_from(endings))
    def _(content, ending):
        try:
            assert len(rows_of(content, ending)) <= len(content)
        except InputError as error:
            assert str(error).startswith("rows")


def test_any_row_is_a_conversation_a_text_or_a_bad_row(count):
    turns = st.lists(st.fixed_dictionaries({"role": WORD}, optional=dict.fromkeys(WORDS[3:10], VALUES)), max_size=3)

    @holds(count, VALUES | st.fixed_dictionaries({"messages": turns}, optional={"tools": VALUES}))
    def _(row):
        with contextlib.suppress(BadRow):
            found = Shapes(Columns()).read(row)
            assert isinstance(found, str) or any(each["role"] == "assistant" for each in found.messages)


def test_any_config_loads_or_is_an_input_error(count):
    sound = b"model: a/b\ndata: {train: [a.csv], prompt: '{a}', response: b}\ntrain: &t\n  rank: 4\nmetrics: [json]\n"
    typed = VALUES.map(json.dumps) | st.text(max_size=6)
    overrides = st.lists(st.tuples(st.sampled_from(list(setting_names(Config))), typed).map("=".join), max_size=2)

    @holds(count, st.just(sound) | damaged(sound) | st.binary(), overrides)
    def _(content, overrides):
        Path("job.yaml").write_bytes(content)
        with contextlib.suppress(InputError):
            config = load_config("job.yaml", overrides)
            assert config.model or config.adapter
