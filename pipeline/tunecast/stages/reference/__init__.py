"""Records what the model as trained does on the held-out rows, and what its base does."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from tunecast.checks import scores, token_ids
from tunecast.checks.record import Reference
from tunecast.checks.scores import RowScore
from tunecast.config.quants import AUTO
from tunecast.data.encode import Example, read_examples
from tunecast.engine import reasons
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Made, Stage
from tunecast.engine.step import step
from tunecast.model.base import Base
from tunecast.outcome import Answers
from tunecast.stages import resources
from tunecast.stages.data import Data
from tunecast.stages.values import Sizes, Tuned
from tunecast.store import files, records
from tunecast.store.artifacts import Artifact
from tunecast.store.content import Content, unkeyed
from tunecast.tokenizer.chat import Chat

FEWEST_SAMPLES, MOST_SAMPLES = 20, 200
CHECK_BUDGET = 1.5e12
"""Parameters times tokens."""
ANSWERS_KEPT = 200
# For a model that comes with no rows. Its own greedy answers stand in for theirs.
QUESTIONS = (
    "Explain in two sentences why the sky is blue.", "Write a Python function that reverses a list.",
    "My order has not arrived. What should I do?", "Translate into French: the library opens at nine.",
    "What is 17 times 23?", "List three things to pack for a winter walk.", "Summarise the rules of chess.",
    "Thanks, that was helpful!", "Give me a JSON object that describes a book.", "Who are you?",
    "Continue: It was late when the train finally", "Is this review positive? The soup was cold.",
)  # fmt: skip


class Summary(BaseModel):
    """The small part of a reference, which a run reads even when it has nothing to do."""

    questions: list[tuple[str, str | None]]
    """Each row's last message, with the row's own answer."""
    trained: list[RowScore]
    base: list[RowScore]
    drift: list[RowScore] = []

    @classmethod
    def of(cls, reference: Artifact) -> "Summary":
        return cls.model_validate_json((reference.path / "summary.json").read_bytes())


class ReferenceFacts(Facts):
    recorded_rows: int = Field(alias="rows")
    by_layer: bool
    on_gpu: bool = False


@dataclass(frozen=True)
class Recorded:
    made: Made[ReferenceFacts]
    stage: "RecordReference"
    samples: int
    """The rows that the final figures are taken on. With `auto`, the rest of the reference makes the choice."""

    def on(self, run: Run, base: Base) -> Made[ReferenceFacts] | None:
        """The same adapter on other weights, or None when they are the same."""
        if base == self.stage.base:
            return None
        return _obtain(run, dataclasses.replace(self.stage, base=base, as_trained=self.made.part("reference.json")))


@step("reference")
def record_reference(run: Run, tuned: Tuned, data: Data | None) -> Recorded:
    settings, choosing = run.config.verify, AUTO in run.config.export.quants
    adapter, samples = tuned.adapter, sample_count(run, tuned.architecture, data)
    stage = RecordReference(
        adapter=adapter,
        base=tuned.base,
        rows=tuned.embedding_rows,
        tokenizer=tuned.tokenizer,
        held_out=data.part("held_out.jsonl") if data else None,
        stops=tuple(data.facts.stops) if data else (),
        # `auto` chooses on rows of its own, so that the final figures are not flattered by the choice.
        samples=min(samples * (1 + choosing), data.facts.examples) if data else 0,
        max_tokens=settings.max_tokens,
        minutes=settings.reference_minutes,
        device=run.config.train.device,
        own_code=tuned.source.runs_own_code(run.config),
    )
    run.before(stage, lambda: expect_checks(run, tuned.architecture, data))
    made = _obtain(run, stage)
    rows = made.facts.recorded_rows
    if tuned.record:
        records.save_run(run.store, tuned.record, {"reference": made.manifest.id})
    if data and (settings.samples or 0) > data.facts.examples:
        run.result.warn(
            f"verify.samples is {settings.samples}, but only {data.facts.examples} rows are held out. "
            "Raise data.holdout, or set data.eval."
        )
    reference = Recorded(made, stage, min(samples, (rows + 1) // 2 if choosing else rows))
    _describe(run, tuned, reference)
    return reference


def sample_count(run: Run, architecture: Made[Sizes], data: Data | None) -> int:
    """Unless they are set, as many held-out rows as the model's size makes affordable."""
    per_row = architecture.facts.parameters * (data.facts.example_tokens if data else 1)
    return run.config.verify.samples or max(FEWEST_SAMPLES, min(MOST_SAMPLES, int(CHECK_BUDGET / per_row)))


def expect_checks(run: Run, architecture: Made[Sizes], data: Data | None) -> None:
    quants = run.config.export.quants
    rows = min(sample_count(run, architecture, data), data.facts.examples) if data else len(QUESTIONS)
    tokens = rows * (data.facts.example_tokens if data else 64)
    run.tools.expect(architecture.facts.parameters, tokens * (len(quants) + 6 * (AUTO in quants)))


def _obtain(run: Run, stage: "RecordReference") -> Made[ReferenceFacts]:
    """A reference with more samples serves for fewer, and one with fewer is extended."""
    siblings = {
        each.manifest.inputs["samples"]: each
        for each in run.store.all(stage.kind)
        if reasons.changed(each.manifest.inputs, stage.inputs) == ["samples"] and not run.store.damage(each)
    }
    if run.has(longer_one := dataclasses.replace(stage, gpu_went_on=True)) or _a_gpu_would_add_rows(run, stage):
        cut = run.store.find(stage.id)
        whole = cut and not run.store.damage(cut)
        return run.obtain(
            dataclasses.replace(longer_one, shorter=cut.part("reference.json") if cut and whole else None)
        )
    if run.has(stage) or not siblings or run.request.redo == run.step.name:
        return run.obtain(stage)
    if longer := [samples for samples in siblings if samples > stage.samples]:
        return run.obtain(dataclasses.replace(stage, samples=min(longer)))
    return run.obtain(dataclasses.replace(stage, shorter=siblings[max(siblings)].part("reference.json")))


def _a_gpu_would_add_rows(run: Run, stage: "RecordReference") -> bool:
    found = run.store.find(stage.id)
    facts = stage.read(found).facts if found else None
    cut_on_a_cpu = facts and facts.recorded_rows < stage.samples and not facts.on_gpu
    return bool(cut_on_a_cpu and stage.device != "cpu" and resources.gpu_memory())


def _describe(run: Run, tuned: Tuned, reference: Recorded) -> None:
    result, summary = run.result, Summary.of(reference.made)
    curves = (files.read_json(first.path / "training.json") if (first := tuned.first.made) else None) or {}
    result.loss, result.eval_loss = (list(map(tuple, curves.get(name, ()))) for name in ("loss", "eval_loss"))
    result.versions = (tuned.made or reference.made).manifest.versions | {
        "llama.cpp": run.tools.runtime.version.removeprefix("llama.cpp ")
    }
    shown = summary.questions[: min(reference.samples, ANSWERS_KEPT)]
    result.answers = [Answers(prompt=asked, expected=answer, answers={}) for asked, answer in shown]
    if sight := tuned.base.sight:
        for row in result.answers:
            row.images = sight.album.thumbnails(row.prompt)
    for name, scored in [("base", summary.base)] * bool(tuned.adapter) + [("trained", summary.trained)]:
        result.models[name] = scores.figures(scored[: reference.samples])
        add_answers(result.answers, name, scored)


def add_answers(answers: Sequence[Answers], name: str, scored: Sequence[RowScore]) -> None:
    for row, score in zip(answers, scored, strict=False):
        if score.text is not None:
            row.answers[name] = score.text


def stop_tokens(chat: Chat, in_rows: Sequence[int]) -> list[int]:
    ends = [chat.end_of_turn_id if chat.definition.template else None, chat.definition.role_id("eos_token")]
    return list(dict.fromkeys(token for token in [*ends, *in_rows] if token is not None))


def questions(chat: Chat) -> list[Example]:
    conversations = [[{"role": "user", "content": text}] for text in QUESTIONS]
    if not chat.definition.template:
        opening = chat.definition.roles["bos_token"] if chat.adds_bos else ""
        return [Example(prompt=opening + text, prompt_ids=chat.encode(opening + text)) for text in QUESTIONS]
    rendered = [(messages, chat.turns.render(messages, prompt=True)) for messages in conversations]
    return [Example(messages=messages, prompt=text, prompt_ids=chat.encode(text)) for messages, text in rendered]


@dataclass(frozen=True)
class RecordReference(Stage[ReferenceFacts]):
    """Makes `reference.json` and `summary.json`."""

    kind = "reference"
    worker = "model"

    adapter: Content | None
    base: Base
    rows: int
    tokenizer: Content
    held_out: Content | None
    stops: tuple[int, ...]
    samples: int
    max_tokens: int
    minutes: float
    as_trained: Content | None = None
    """Set when this is the reference of a merge that moves the model on purpose."""
    shorter: Content | None = unkeyed(default=None)
    """An earlier reference with fewer samples, which this one extends."""
    device: str = unkeyed(default="auto")
    gpu_went_on: bool = False
    """It extends a reference that a CPU had no time to finish."""
    own_code: bool = False

    def run(self, out: Path, log: Path) -> ReferenceFacts:
        from tunecast.checks.recording import Recorder

        chat = Chat.load(self.tokenizer.path)
        beside = Reference.load(self.as_trained.path).rows[: self.samples or None] if self.as_trained else []
        if beside:
            examples = [row.example for row in beside]
        else:
            examples = read_examples(self.held_out.path, self.samples) if self.held_out else questions(chat)
        stops = stop_tokens(chat, self.stops)
        recorder = Recorder(
            self.base, self.adapter.path if self.adapter else None, self.rows, self.device, stops, self.max_tokens
        )
        done = Reference.load(self.shorter.path).rows if self.shorter else []
        rows = recorder.record(examples, done, beside, self.minutes * 60)
        reference = Reference(probes=token_ids.probe_ids(chat), stops=stops, rows=rows)
        (out / "reference.json").write_text(reference.model_dump_json(), encoding="utf-8")
        summary = Summary(
            questions=[(row.example.asked, row.example.answer) for row in rows],
            trained=[scores.score(row, row.trained, stops, chat.decode) for row in rows],
            base=[scores.score(row, row.base, stops, chat.decode) for row in rows],
            drift=[
                scores.score(old, row.drift, stops, chat.decode)
                for old, row in zip(beside, rows, strict=False)
                if row.drift
            ],
        )
        (out / "summary.json").write_text(summary.model_dump_json(), encoding="utf-8")
        cut = (
            f"The reference holds {len(rows)} of {len(examples)} rows, as verify.reference_minutes ran out. "
            "Raise that, or use --redo reference on a faster machine."
        )
        warnings, on_gpu = [cut] * (len(rows) < len(examples)), recorder.model.device.type == "cuda"
        return ReferenceFacts(rows=len(rows), by_layer=recorder.by_layer, on_gpu=on_gpu, warnings=warnings)
