"""`tunecast eval`: answers any rows by the original and by each published file."""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from tunecast.commands.chat import Target
from tunecast.config.load import ConfigSource, load_config
from tunecast.config.schema import Config
from tunecast.data.encode import Example
from tunecast.data.questions import UNANSWERED, Questions
from tunecast.data.readers import files as readers
from tunecast.data.rows import Walk
from tunecast.data.shapes import Columns
from tunecast.engine.run import Request, Run
from tunecast.errors import InputError
from tunecast.evaluation import compare, metrics
from tunecast.evaluation.answers import ANSWERS, read_answers
from tunecast.evaluation.eval_set import EvalSet
from tunecast.evaluation.score import score
from tunecast.outcome import Answers, FileResult, Statement
from tunecast.report import verdict
from tunecast.results import Result
from tunecast.sources import tables
from tunecast.stages.data import write_lines
from tunecast.stages.evaluate import evaluate_file
from tunecast.stages.original import ROWS_TO_CHOOSE_BY, chosen_metrics
from tunecast.stages.untuned import original_gguf
from tunecast.store import files
from tunecast.store.artifacts import Store
from tunecast.store.content import Content
from tunecast.store.published import published, published_file, require_as_written
from tunecast.tokenizer.chat import Chat
from tunecast.vision.image_store import MARKER, ImageStore

MOST_ROWS = 100_000
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NOT_TEXT = re.compile(
    rf"\s*[=+\-@].*|[\t\r].*|\s*(true|false|#[a-z/0!?]+)\s*|(?=.*\d)([\W\d]|e|t|[ap]m|{_MONTH})+",
    re.IGNORECASE | re.DOTALL,
)
"""What a spreadsheet would take for a formula, a truth value, a number or a date."""


def evaluate(source: ConfigSource, overrides: Sequence[str], rows: str, output: Path | None) -> Result:
    run = Run(load_config(source, overrides), Request())
    with files.temporary() as folder, run.store.in_use():
        return _evaluate(run, rows, output, folder)


def _evaluate(run: Run, rows: str, output: Path | None, folder: Path) -> Result:
    config, report, result = run.config, published(run.config), Result(name=run.config.name)
    found = tables.resolve(load_config(config, [f"data.eval={rows}"]).data.eval, "test", run.store, fetch=True)
    if output:
        _check_output(output, config, found)
    require_as_written(config, "tokenizer/tokenizer.json")
    tuned = Target.find(config, (), None).gguf(folder / "images")
    processor = tuned.projector.image_processor if tuned.projector else None
    chat = processor.chat if processor else Chat.load(config.output / "tokenizer")
    examples = _examples(config, chat, found, result, processor.image_store if processor else None)
    write_lines(folder / "rows.jsonl", (each.model_dump() for each in examples))
    tokenizer = Content.of_files(config.output / "tokenizer", files.listing(config.output / "tokenizer").values())
    asked = Content.of_file(folder / "rows.jsonl"), len(examples)
    eval_set = EvalSet(tokenizer, *asked, (), config.verify.max_tokens, "whole", without_loss=True)

    made = {"original": evaluate_file(run, original_gguf(config, tuned), eval_set, "original")}
    for file in report.whole_files:
        gguf = dataclasses.replace(tuned, file=Content.of_file(published_file(config, report, file.quant)))
        made[file.quant] = evaluate_file(run, gguf, eval_set, file.quant, bool(config.export.chat_template))
    result.answers = [
        Answers(prompt=str(each.messages[-1]["content"]), expected=each.answer, answers={}) for each in examples
    ]
    answers = {name: read_answers(each.path / ANSWERS) for name, each in made.items()}
    for name, own in answers.items():
        for row, answer in zip(result.answers, own, strict=True):
            row.answers[name] = answer.text or ""
    # Written before any metric is called, so that one that fails loses no answer.
    if output:
        _write(output, result.answers)

    answered = [each for each in examples if each.answer is not None]
    suited = metrics.suited_to(answered[:ROWS_TO_CHOOSE_BY])
    chosen = [metric for metric in chosen_metrics(config, suited) if metric.name != compare.LOSS]
    scores = {name: score(eval_set, own, chosen) for name, own in answers.items()}
    figures = {name: each.figures.model_copy(update={"rows": len(answered)}) for name, each in scores.items()}
    result.models = {"original": figures["original"]}
    for file in report.whole_files:
        compared = compare.compare(scores["original"].measures, scores[file.quant].measures)
        known = file.model_dump(include={"path", "quant", "bytes", "sha256", "bits_per_weight"})
        result.files.append(FileResult(**known, **figures[file.quant].model_dump()))
        if compared:
            word = compare.tuning(compared, [metric.name for metric in chosen])
            # One word for all the files, with the smallest one's figures.
            result.tuning = word if not result.verdict or word == result.tuning else "unclear"
            result.comparisons = result.comparisons or compared
            text = verdict.against_original(file.quant, word, compared)
            result.verdict.append(Statement(about=file.quant, word=word, text=text))
    return result


def _check_output(output: Path, config: Config, rows: Sequence[tables.DataFile]) -> None:
    """Before any answer is made."""
    if output.is_dir() or any(output.resolve() == each.file.path.resolve() for each in rows):
        raise InputError(f"-o names {output}, which is a folder or the rows themselves. Name a new CSV file.")
    if output.suffix.lower() != ".csv":
        raise InputError(f"-o names {output}, but the answers are written as CSV. End the name in .csv.")
    named = [*config.data.train, *config.data.eval, *(each for one in config.phases for each in (*one.data, *one.eval))]
    for source in (each for each in named if output.exists() and Path(each.path).is_absolute()):
        with contextlib.suppress(tables.MissingData):
            if any(output.samefile(each.file.path) for each in tables.resolve([source], "train", Store(), fetch=False)):
                raise InputError(f"-o names {output}, which the config reads as data. Name a new CSV file.")
    is_new = not output.exists()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.open("a").close()
    except OSError as error:
        raise InputError(f"-o names {output}, which cannot be written: {error.strerror}.") from error
    if is_new:
        output.unlink()


def _examples(
    config: Config, chat: Chat, found: Sequence[tables.DataFile], result: Result, images: ImageStore | None
) -> list[Example]:
    columns, examples = Columns.of(config.data), []
    walk = Walk(chat, columns, config.train.max_length, config.data.bad_rows == "stop", image_store=images)
    walk.shapes = Questions(columns)
    unread = (row for source in found for row in readers.read(source, walk.shapes.fits))
    if next(itertools.islice(unread, MOST_ROWS, None), None):
        raise InputError(f"{found[0].label} has over {MOST_ROWS:,} rows, the limit for `eval`. Split it.")
    for row in walk.rows(found):
        examples.append(example := Example(**row.encoded.example))
        if images and MARKER.search(example.prompt):
            example.messages[-1]["content"] = MARKER.sub(f"[image, line {row.line}] ", example.messages[-1]["content"])
        if UNANSWERED in (example.answer or ""):
            example.answer, example.answer_ids = None, []
    result.warn(*walk.warnings())
    return examples


def _write(path: Path, rows: Sequence[Answers]) -> None:
    """With a byte-order mark, by which Excel knows UTF-8, and an apostrophe before what it would not keep as text."""
    table = [["prompt", "expected", *rows[0].answers]]
    table += [[row.prompt, row.expected or "", *row.answers.values()] for row in rows]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(
            [f"'{text}" if _NOT_TEXT.fullmatch(text) else text for text in row] for row in table
        )
