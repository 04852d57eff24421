"""`tunecast eval`: answers any rows by the original and by each published file."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from tunecast.checks import metrics, paired, readings
from tunecast.checks.metrics import Metric
from tunecast.commands.chat import Target
from tunecast.config.load import ConfigSource, load_config
from tunecast.config.schema import Config
from tunecast.data.encode import Example
from tunecast.data.questions import UNANSWERED, Questions
from tunecast.data.rows import Walk
from tunecast.data.shapes import Columns
from tunecast.errors import InputError
from tunecast.llamacpp.eyes import Eyes
from tunecast.llamacpp.server import serve
from tunecast.llamacpp.toolchain import Runtime
from tunecast.outcome import Answers, Figures, FileResult, Statement
from tunecast.report import verdict
from tunecast.results import Result
from tunecast.sources import tables
from tunecast.stages.original import named_metrics
from tunecast.stages.original.untuned import original_gguf
from tunecast.store import files
from tunecast.store.artifacts import Store
from tunecast.store.published import published, published_file, require_as_written
from tunecast.tokenizer.chat import Chat
from tunecast.vision.album import MARKER, Album
from tunecast.vision.sight import has_images

MOST_ROWS = 100_000
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NOT_TEXT = re.compile(
    rf"\s*[=+\-@].*|[\t\r].*|\s*(true|false|#[a-z/0!?]+)\s*|(?=.*\d)([\W\d]|e|t|[ap]m|{_MONTH})+",
    re.IGNORECASE | re.DOTALL,
)
"""What a spreadsheet would take for a formula, a truth value, a number or a date."""


def evaluate(source: ConfigSource, overrides: Sequence[str], rows: str, output: Path | None) -> Result:
    with files.temporary() as album:
        return _evaluate(load_config(source, overrides), rows, output, album)


def _evaluate(config: Config, rows: str, output: Path | None, album: Path) -> Result:
    report, result = published(config), Result(name=config.name)
    found = tables.resolve(load_config(config, [f"data.eval={rows}"]).data.eval, "test", Store(), fetch=True)
    if output and (output.is_dir() or any(output.resolve() == each.file.path.resolve() for each in found)):
        raise InputError(f"-o names {output}, which is a folder or the rows themselves. Name a new CSV file.")
    if output and output.suffix.lower() != ".csv":
        raise InputError(f"-o names {output}, but the answers are written as CSV. End the name in .csv.")
    require_as_written(config, "tokenizer/tokenizer.json")
    target = Target.find(config, (), None)
    sight = eyes.sight if (eyes := target.eyes(album)) else None
    chat = sight.chat if sight else Chat.load(config.output / "tokenizer")
    examples = _examples(config, chat, found, result, sight.album if sight else None)
    answered = [each for each in examples if each.answer is not None]
    chosen = [metric for metric in named_metrics(config) if metric.name != paired.LOSS]
    chosen += [
        Metric(name) for name in metrics.suited_to(answered) if not config.metrics and Metric(name) not in chosen
    ]

    models = {"original": original_gguf(config, target.file, eyes)}
    models |= {file.quant: (published_file(config, report, file.quant), eyes) for file in report.whole_files}
    rooms = [max(config.verify.max_tokens, len(each.answer_ids) * 3 // 2) for each in examples]
    texts = {name: _answers(name, *parts, target.runtime, chat, examples, rooms) for name, parts in models.items()}
    result.answers = [
        Answers(prompt=_asked(each), expected=each.answer, answers={name: said[at] for name, said in texts.items()})
        for at, each in enumerate(examples)
    ]
    # Written before any metric is called, so that one that fails loses no answer.
    if output:
        _write(output, result.answers)
    kept = {
        name: [text for text, each in zip(said, examples, strict=True) if each.answer is not None]
        for name, said in texts.items()
    }
    scores = {
        name: {metric.name: metric.scores(said, answered) for metric in chosen if said} for name, said in kept.items()
    }
    means = {name: {metric: sum(each) / len(each) for metric, each in own.items()} for name, own in scores.items()}
    result.models = {"original": Figures(metrics=means["original"], rows=len(answered))}
    for file in report.whole_files:
        compared = paired.compare_all(scores["original"], scores[file.quant])
        known = file.model_dump(include={"path", "quant", "bytes", "sha256", "bits_per_weight"})
        result.files.append(FileResult(**known, metrics=means[file.quant], rows=len(answered)))
        if compared:
            word = paired.tuning(compared, [metric.name for metric in chosen])
            result.verdict.append(
                Statement(about=file.quant, word=word, text=verdict.against_original(file.quant, word, compared))
            )
    return result


def _examples(
    config: Config, chat: Chat, found: Sequence[tables.DataFile], result: Result, album: Album | None
) -> list[Example]:
    walk = Walk(chat, Columns.of(config.data), config.train.max_length, config.data.bad_rows == "stop", album=album)
    walk.shapes, examples = Questions(Columns.of(config.data)), []
    for row in walk.rows(found):
        examples.append(example := Example(**row.encoded.example))
        if album and has_images(example.prompt_ids):
            example.messages[-1]["content"] = MARKER.sub(f"[image, line {row.line}] ", example.messages[-1]["content"])
        if UNANSWERED in (example.answer or ""):
            example.answer, example.answer_ids = None, example.answer_ids[-1:]
        if len(examples) > MOST_ROWS:
            raise InputError(f"{row.file} has over {MOST_ROWS:,} rows, the limit for `eval`. Split it.")
    result.warn(*walk.warnings())
    return examples


def _asked(example: Example) -> str:
    return str(example.messages[-1]["content"])


def _answers(
    name: str,
    file: Path,
    eyes: Eyes | None,
    runtime: Runtime,
    chat: Chat,
    examples: Sequence[Example],
    rooms: Sequence[int],
) -> list[str]:
    asked = [(each.prompt_ids, room) for each, room in zip(examples, rooms, strict=True)]
    longest = max(len(ids) + room for ids, room in asked)
    with (
        files.temporary() as folder,
        serve(runtime, file, folder / "log", longest, len(asked), eyes=eyes) as server,
    ):
        replies = readings.side_by_side(server, lambda each: server.complete(*each), asked, f"asking {name}")
    return [chat.decode(reply["tokens"][: -1 if reply["stop_type"] == "eos" else None]) for reply in replies]


def _write(path: Path, rows: Sequence[Answers]) -> None:
    """With a byte-order mark, by which Excel knows UTF-8, and an apostrophe before what it would not keep as text."""
    table = [["prompt", "expected", *rows[0].answers]]
    table += [[row.prompt, row.expected or "", *row.answers.values()] for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(
            ["'" * bool(_NOT_TEXT.fullmatch(text)) + text for text in row] for row in table
        )
