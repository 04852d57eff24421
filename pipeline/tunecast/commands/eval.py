"""`tunecast eval`: answers any rows with the original model and with each published file, and scores the answers."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunecast import metrics
from tunecast.commands import sweep_choice
from tunecast.commands.target import Target, served_quant
from tunecast.config.load import ConfigSource, load_config
from tunecast.config.schema import Config
from tunecast.data.columns import as_text
from tunecast.data.duplicates import duplicate_key_of
from tunecast.data.encode import Example
from tunecast.data.logs import tasks
from tunecast.data.questions import UNANSWERED, Questions
from tunecast.data.rows import Reader, RowEncoder
from tunecast.data.shapes import Columns, Conversation
from tunecast.data.thoughts import Thoughts
from tunecast.engine.run import Request, Run
from tunecast.errors import InputError
from tunecast.evaluation import compare
from tunecast.evaluation.answers import ANSWERS, read_answers
from tunecast.evaluation.default_metrics import suited_to
from tunecast.evaluation.eval_set import EvalSet
from tunecast.evaluation.score import Scores, add_texts, score
from tunecast.evaluation.scorers import Scorer
from tunecast.evaluation.task import ROWS_TO_CHOOSE_BY, TASK
from tunecast.outcome import Answers, FileResult, Outcome, StageResult, Verdict
from tunecast.report import spreadsheet
from tunecast.results import Result
from tunecast.serving.answering import as_trained
from tunecast.serving.settings import ServingSettings
from tunecast.sources import tables
from tunecast.stages.evaluate.candidates import ServedFile
from tunecast.stages.evaluate.new_rows import baselines_on
from tunecast.stages.evaluate.original import chosen_metrics
from tunecast.stages.export.untuned import original_gguf
from tunecast.stages.prepare.audit import ROWS, Audited, audit_of, stored_rows, task_of
from tunecast.stages.prepare.data import with_first_release, with_instruction, write_lines
from tunecast.stages.prepare.teach.local import teacher_of
from tunecast.store import files
from tunecast.store.artifacts import Artifact
from tunecast.store.content import Content
from tunecast.store.published import current, published, published_file, require_as_written
from tunecast.teacher.judge import JUDGE, Judge
from tunecast.tokenizer.chat import Chat
from tunecast.verdict.files import compare_with_baselines
from tunecast.verdict.recommendation import recommend
from tunecast.vision.image_store import MARKER, ImageStore

MOST_ROWS = 100_000


def evaluate(source: ConfigSource, overrides: Sequence[str], rows: str, output: Path | None) -> Result:
    """Answer and score the `rows`, and write the answers to `output` if that is given."""
    run = Run(sweep_choice.load(source, overrides), Request())
    run.enter(StageResult(name="eval", status="pending"), trails=False)
    with files.temporary() as folder, run.store.in_use():
        return _evaluate(run, rows, output, folder)


def _evaluate(run: Run, rows: str, output: Path | None, folder: Path) -> Result:
    """Do the work of `evaluate`, with `folder` for temporary files."""
    config = run.config
    report = published(config)
    result = Result(name=config.name)
    data_files = tables.resolve(load_config(config, [f"data.eval={rows}"]).data.eval, "test", run.store, fetch=True)
    if output:
        spreadsheet.check_output(output, config, data_files)
    require_as_written(config, "tokenizer/tokenizer.json")
    target = Target.as_published(config, None)
    tuned = target.gguf(folder / "images")
    processor = tuned.projector.image_processor if tuned.projector else None
    chat = processor.chat if processor else Chat.load(config.output / "tokenizer")
    examples, cells = _read_examples(
        config, chat, data_files, result, processor.image_store if processor else None, target.settings
    )
    write_lines(folder / "rows.jsonl", (example.model_dump() for example in examples))
    tokenizer = Content.of_files(config.output / "tokenizer", files.listing(config.output / "tokenizer").values())
    rows_and_count = Content.of_file(folder / "rows.jsonl"), len(examples)
    audited = audit_of(run.store, current(config, run.store))
    task = audited.part(TASK) if audited else None
    eval_set = EvalSet(tokenizer, *rows_and_count, (), config.verify.max_tokens, "whole", without_loss=True, task=task)

    candidates = {"original": ServedFile(original_gguf(config, tuned), "original", bool(report.pruning))}
    for file in report.whole_files:
        gguf = dataclasses.replace(tuned, file=Content.of_file(published_file(config, report, file.quant)))
        schema = config.output if Target.as_published(config, file.quant).grammar else None
        candidates[file.quant] = ServedFile(gguf, file.quant, bool(config.export.chat_template), schema)
    result.answers = [
        Answers(prompt=str(example.messages[-1]["content"]), expected=example.answer, answers={})
        for example in examples
    ]
    given = {
        name: read_answers(candidate.answers(run, eval_set).path / ANSWERS) for name, candidate in candidates.items()
    }
    for name, answers in given.items():
        add_texts(result.answers, name, [answer.text or "" for answer in answers])
    # Written before any metric is called, so that one that fails loses no answer.
    if output:
        _write_answers(output, result.answers, cells)

    scorers = _choose_scorers(run, report, audited, examples, eval_set)
    # No stored scores are used, since a user's metric may read a file that has changed, and `eval` has no --redo.
    scores = {name: score(eval_set, answers, scorers) for name, answers in given.items()}
    for name, model_scores in scores.items():
        model_scores.add_to(result.answers, name)
    _report_leaks(result, examples, eval_set, audited)
    if output:
        _write_answers(output, result.answers, cells)
    scored_count = sum(row.expected is not None and not row.leaked for row in result.answers)
    figures = {
        name: model_scores.figures.model_copy(update={"rows": scored_count}) for name, model_scores in scores.items()
    }
    result.models = {"original": figures["original"]}
    for file in report.whole_files:
        file_fields = file.model_dump(include={"path", "quant", "bytes", "sha256", "bits_per_weight"})
        result.files.append(FileResult(**file_fields, **dict(figures[file.quant])))

    def answered_rows(tokenizer: Content) -> EvalSet:
        """Return the rows that have an expected answer, encoded for the given tokenizer."""
        encoded = examples
        if report.pruning:
            encoded = _read_examples(config, Chat.load(tokenizer.path), data_files, Result(), None, target.settings)[0]
        rows = [row.model_dump() for row in encoded if row.answer is not None]
        write_lines(path := folder / "answered.jsonl", rows)
        return dataclasses.replace(eval_set, tokenizer=tokenizer, rows=Content.of_file(path), samples=len(rows))

    baselines = {"original": scores["original"]}
    if scorers and scored_count > 1 and not config.whole:
        if audited:
            baselines |= baselines_on(config, answered_rows, scorers, audited, processor)
        elif report.against.keys() - {"original"}:
            baselines["prompted"] = Scores()
    result.models |= {name: rival.figures for name, rival in baselines.items() if name != "original" and rival.rows}

    rivals, names = {name: rival.measures for name, rival in baselines.items()}, [scorer.name for scorer in scorers]
    compare_with_baselines(result, {file.quant: scores[file.quant].measures for file in result.files}, rivals, names)
    if not result.against:
        return result
    if result.tuning == "unmeasured":
        result.warn(
            "It could not be measured whether tuning helped, because the original model was not scored with a "
            "few-shot prompt. That needs the job's store, and verify.original_minutes above 0."
        )
    served = served_quant(config, report)
    alone = Verdict(files=[file for file in result.files if file.quant == served], simple_method=report.simple_method)
    result.recommendation, result.headline = recommend(
        alone, scores[served].measures, rivals, names, bool(config.verify.bounds)
    )
    return result


def _choose_scorers(
    run: Run, report: Outcome, audited: Audited | None, examples: Sequence[Example], eval_set: EvalSet
) -> list[Scorer]:
    """Return the metrics of the job's own verdict or, if it had none, those that suit these rows."""
    config, measured = run.config, report.models["trained"].metrics
    answered = [row for row in examples if row.answer is not None][:ROWS_TO_CHOOSE_BY]
    task_metrics = (
        task_of(audited).metrics if audited else [name for name in measured if metrics.named(name).scores_text]
    )
    suited = (task_metrics or suited_to(answered, Thoughts.of(eval_set.chat))) if answered else []
    judge = Judge.by(teacher_of(config, run.store, fetch=True)) if config.teacher and JUDGE in measured else None
    return [scorer for scorer in chosen_metrics(config, suited, judge) if scorer.name != compare.LOSS]


def _report_leaks(result: Result, examples: Sequence[Example], eval_set: EvalSet, audited: Artifact | None) -> None:
    """Warn about rows that were trained on, or that have a near-duplicate in training.

    The job's own leaked held-out rows are excluded, as in its verdict. Other such rows are still scored, since the user
    asked for them.
    """
    training_keys = {row.duplicate_key for row in stored_rows(audited.path / ROWS)} if audited else set()
    result.leaked = sum(row.leaked for row in result.answers)
    pairs = zip(examples, result.answers, strict=True)
    trained_on = sum(
        row.expected is not None and not row.leaked and duplicate_key_of(example, eval_set.chat) in training_keys
        for example, row in pairs
    )
    if result.leaked:
        result.warn(f"{result.leaked:,} of the job's held-out rows duplicate training rows, so they were excluded.")
    if trained_on:
        result.warn(
            f"{trained_on:,} of the scored rows were trained on, or duplicate such a row. That inflates the scores."
        )


class _FixedRequests(Questions):
    """Reads a row as `host` passes it to a model with a fixed request: without earlier turns, tools or instructions."""

    def __init__(self, columns: Columns, settings: ServingSettings) -> None:
        super().__init__(columns)
        self._serving = settings

    def read(self, row: Any) -> Conversation | str:
        if isinstance(conversation := super().read(row), str):
            return conversation
        *prompt, answer = conversation.messages
        return Conversation([*map(dict, as_trained(self._serving, prompt)), answer], [])


def _read_examples(
    config: Config,
    chat: Chat,
    data_files: Sequence[tables.DataFile],
    result: Result,
    images: ImageStore | None,
    settings: ServingSettings,
) -> tuple[list[Example], list[Any]]:
    """Encode the rows, and return the examples together with each row's original cells."""
    columns = with_first_release(with_instruction(Columns.of(config.data), config), config, data_files)
    examples, cells = [], []
    columns = dataclasses.replace(columns, prompt=config.data.prompt, system=settings.system_prompt)
    if settings.fixed_request and not columns.task:
        # Every prompt has this phrase, so all logged calls lose their system prompts, as they would in `host`.
        columns = dataclasses.replace(columns, task=tasks.EVERY)
    encoder = RowEncoder(
        chat,
        columns,
        config.train.max_length or settings.context_length,
        config.data.bad_rows == "stop",
        image_store=images,
    )
    encoder.shapes = _FixedRequests(columns, settings) if settings.fixed_request else Questions(columns)
    if next(itertools.islice(Reader(data_files, encoder.shapes), MOST_ROWS, None), None):
        raise InputError(f"{data_files[0].label} has over {MOST_ROWS:,} rows, the limit for `eval`. Split it.")
    for row in encoder.rows(data_files):
        examples.append(example := Example(**row.encoded.example))
        cells.append(row.cells if isinstance(row.cells, dict) else {})
        if images and MARKER.search(example.prompt):
            example.messages[-1]["content"] = MARKER.sub(f"[image, line {row.line}] ", example.messages[-1]["content"])
        if UNANSWERED in (example.answer or ""):
            example.answer, example.answer_ids = None, []
    result.warn(*encoder.warnings())
    if count := sum("model_labelled_by" in row_cells for row_cells in cells):
        result.warn(f"{count:,} of the expected answers are model-labelled, so they measure agreement, not accuracy.")
    return examples, cells


def _write_answers(path: Path, rows: Sequence[Answers], cells: Sequence[dict[str, Any]]) -> None:
    """Write a CSV file with the prompt, the answers and their scores, followed by the user's own columns."""
    models = list(rows[0].answers)
    score_columns = list(
        {(model, metric): 0 for row in rows for model, model_scores in row.scores.items() for metric in model_scores}
    )
    header = ["prompt", "expected", *models, *(f"{model} {metric}" for model, metric in score_columns)]
    user_columns = list({name: 0 for row_cells in cells for name in row_cells})
    table: list[list[str | float]] = [
        [*header, *(f"{name} (yours)" if name in header else name for name in user_columns)]
    ]
    for row, row_cells in zip(rows, cells, strict=True):
        scores = [round(row.scores[model][metric], 4) if model in row.scores else "" for model, metric in score_columns]
        user_cells = [as_text(row_cells.get(name)) for name in user_columns]
        table.append([row.prompt, row.expected or "", *row.answers.values(), *scores, *user_cells])
    spreadsheet.write(path, table)
