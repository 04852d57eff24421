"""Records what the model as trained does on the held-out rows, and what its base does."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from tunecast.checks import scores, token_ids
from tunecast.checks.record import Reference
from tunecast.checks.scores import RowScore
from tunecast.data.encode import Example
from tunecast.engine.stage import Facts, Stage
from tunecast.model.base import Base
from tunecast.stages.data import read_examples
from tunecast.store.content import Content, unkeyed
from tunecast.tokenizer.chat import Chat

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


def questions(chat: Chat) -> list[Example]:
    conversations = [[{"role": "user", "content": text}] for text in QUESTIONS]
    if not chat.definition.template:
        opening = chat.definition.roles["bos_token"] if chat.adds_bos else ""
        return [Example(prompt=opening + text, prompt_ids=chat.encode(opening + text)) for text in QUESTIONS]
    rendered = [(messages, chat.turns.render(messages, prompt=True)) for messages in conversations]
    return [Example(messages=messages, prompt=text, prompt_ids=chat.encode(text)) for messages, text in rendered]


@dataclass(frozen=True)
class RecordReference(Stage):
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

    def run(self, out: Path, log: Path) -> Facts:
        from tunecast.model.recording import Recorder

        chat = Chat.load(self.tokenizer.path)
        beside = Reference.load(self.as_trained.path).rows[: self.samples or None] if self.as_trained else []
        if beside:
            examples = [row.example for row in beside]
        else:
            examples = read_examples(self.held_out.path, self.samples) if self.held_out else questions(chat)
        ends = [chat.end_of_turn_id if chat.definition.template else None, chat.definition.role_id("eos_token")]
        stops = list(dict.fromkeys(token for token in [*ends, *self.stops] if token is not None))
        recorder = Recorder(
            self.base, self.adapter.path if self.adapter else None, self.rows, self.device, stops, self.max_tokens
        )
        done = Reference.load(self.shorter.path).rows if self.shorter else []
        rows = recorder.record(examples, done, beside, self.minutes * 60)
        reference = Reference(probes=token_ids.probe_ids(chat), stops=stops, rows=rows)
        (out / "reference.json").write_text(reference.model_dump_json(), encoding="utf-8")
        summary = Summary(
            questions=[(_asked(row.example), row.example.answer) for row in rows],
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
        return {"rows": len(rows), "by_layer": recorder.by_layer, "warnings": [cut] * (len(rows) < len(examples))}


def _asked(example: Example) -> str:
    return str(example.messages[-1]["content"] if example.messages else example.prompt)[-600:]
