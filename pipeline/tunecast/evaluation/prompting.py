"""Tells the original its task as a careful person would: the labels or the schema, and examples from training."""

import collections
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass

from tunecast.data import spans
from tunecast.data.columns import BadRow
from tunecast.data.encode import Example, encode
from tunecast.data.shapes import Conversation
from tunecast.data.text_rows import TextRow
from tunecast.data.thoughts import Thoughts
from tunecast.evaluation.task import WHOLE, Task
from tunecast.tokenizer.chat import Chat
from tunecast.tokenizer.template import Message
from tunecast.vision.image_store import MARKER

FEWEST_EXAMPLES, MOST_EXAMPLES, PROSE_EXAMPLES, FOR_EACH_LABEL = 24, 160, 8, 2
NO_LIMIT = 10**9


def instruction(task: Task) -> str:
    if WHOLE in task.labels:
        listed = "\n".join(sorted(task.labels[WHOLE]))
        return f"Answer each message with exactly one of these labels, and nothing else:\n{listed}"
    if task.json_schema:
        schema = json.dumps(task.json_schema, ensure_ascii=False)
        return f"Answer each message with JSON that follows this schema, and nothing else:\n{schema}"
    return ""


def examples_from(rows: Sequence[TextRow], task: Task) -> list[TextRow]:
    """The labels take turns, the commonest first, so that any start of the list covers as many as it can."""
    field = next(iter(task.labels), None)
    by_label = collections.defaultdict[str, list[TextRow]](list)
    for row in sorted({row.twin: row for row in rows if row.whole}.values(), key=lambda row: row.twin):
        if not MARKER.search(row.prompt):
            by_label["" if field is None else str(task.fields_of(row.answer or "").get(field))].append(row)
    in_turn = itertools.chain(*itertools.zip_longest(*sorted(by_label.values(), key=len, reverse=True)))
    count = min(MOST_EXAMPLES, max(FEWEST_EXAMPLES, FOR_EACH_LABEL * len(by_label)))
    return list(itertools.islice(filter(None, in_turn), count if task.has_one_right_answer else PROSE_EXAMPLES))


@dataclass(frozen=True)
class Prompt:
    chat: Chat
    system: str
    """That of most rows. A row with another keeps it, before its first question."""
    instruction: str
    examples: Sequence[TextRow]
    newline: int | None = None
    """Set for a model that never learned a chat template. It gets plain lines, and an answer ends with its line."""

    def __str__(self) -> str:
        return "\n\n".join([self._opening, *(f"Input: {row.prompt}\nOutput: {row.answer}" for row in self._shown)])

    @property
    def _opening(self) -> str:
        return "\n\n".join(filter(None, [self.system, self.instruction]))

    @property
    def _shown(self) -> list[TextRow]:
        return sorted(self.examples, key=lambda row: row.twin[::-1])

    def applied(self, row: Example, thoughts: Thoughts) -> Example:
        """The row keeps its messages and its answer, so that metrics see what they see for any model."""
        own, turns = system_of(row), [each for each in row.messages if each["role"] != "system"]
        if own != self.system:
            turns[0] = turns[0] | {"content": f"{own}\n\n{turns[0]['content']}".lstrip()}
        if self.newline is not None:
            asked = "\n".join(each["content"] for each in turns)
            prompt = f"{self.chat.definition.roles['bos_token'] if self.chat.adds_bos else ''}{self}"
            prompt += f"\n\nInput: {asked}\nOutput:"
            answer = [*self.chat.encode_continuation(f" {thoughts.answer(row.answer or '')}"), self.newline]
            return row.model_copy(
                update={"prompt": prompt, "prompt_ids": self.chat.encode(prompt), "answer_ids": answer}
            )
        shown = [each for at, example in enumerate(self._shown) for each in _exchange(example, at)]
        earlier = [{"role": "system", "content": self._opening}] * bool(self._opening) + shown + turns
        prompt = spans.render(self.chat.turns, earlier, row.tools, prompt=True)
        return row.model_copy(update={"prompt": prompt, "prompt_ids": self.chat.encode(prompt)})


def system_of(row: Example) -> str:
    return "\n".join(each["content"] for each in row.messages if each["role"] == "system")


def _exchange(row: TextRow, number: int) -> list[Message]:
    answer: Message = {"role": "assistant", "content": "" if row.calls else row.answer}
    if row.calls:
        calls = enumerate(json.loads(row.answer or ""))
        answer["tool_calls"] = [{"id": f"ex{number:04d}{at:03d}", "type": "function", "function": c} for at, c in calls]
    return [{"role": "user", "content": row.prompt}, answer]


def as_written(chat: Chat, row: TextRow, like: Example) -> str:
    """A training row's answer as a model would write it, which for a tool call depends on the template."""
    try:
        found = encode(chat, Conversation(_exchange(row, 0), like.tools), NO_LIMIT) if row.calls else None
    except BadRow:
        return ""
    return str(found.example["answer"] if found else row.answer)
