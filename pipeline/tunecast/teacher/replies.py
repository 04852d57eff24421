"""What a teacher is asked, and what its reply is worth."""

import collections
import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from tunecast.data.thoughts import Thoughts
from tunecast.evaluation.metrics import parsed
from tunecast.store.hashing import digest

Problem = Literal["refused", "cut", "off the schema", "empty", "rejected by the server"]
REJECTED: Problem = "rejected by the server"
_REFUSAL = re.compile(
    r"(?i)[^.!?]{0,60}\bi(?:(?: am|['’]m) unable to| cannot| can['’]?t| won['’]t) (?:help|assist|comply|fulfil+)"
    r"(?: you)?(?: with)? (?:that|this)(?: request)?\W*$"
)
"""A whole reply that declines, from a server that does not mark it so."""
_FENCE = re.compile(r"```\w*\s*(.*?)\s*```", re.DOTALL)


@dataclass(frozen=True)
class Question:
    messages: list[dict[str, Any]]
    labels: Sequence[str] = ()
    schema: dict[str, Any] | None = None
    seed: int | None = None
    """Set where the reply is to be sampled, and not greedy."""

    @functools.cached_property
    def key(self) -> str:
        return digest([self.messages, sorted(self.labels), self.schema, self.seed])

    @property
    def tokens(self) -> int:
        """Roughly, by its characters."""
        return sum(len(str(each["content"])) // 4 + 6 for each in self.messages)

    @property
    def json_schema(self) -> dict[str, Any] | None:
        """A server takes only objects, so a label is wrapped in one."""
        return object_of(label={"type": "string", "enum": list(self.labels)}) if self.labels else self.schema


def object_of(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class Reply(BaseModel):
    """As it came. This is what the store keeps."""

    text: str = ""
    problem: Problem | None = None
    max_tokens: int = 0

    def read(self, asked: Question) -> "Reply":
        """With its label as the list spells it, or its JSON on one line."""
        import jsonschema

        text = Thoughts().answer(self.text).strip()
        if self.problem or not text or _REFUSAL.match(text):
            return Reply(problem=self.problem or ("refused" if text else "empty"))
        value = parsed(fenced[1] if (fenced := _FENCE.fullmatch(text)) else text)
        if asked.labels:
            said = next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else text
            found = [each for each in asked.labels if each == said]
            found = found or [each for each in asked.labels if _loosely(each) == _loosely(str(said))]
            return Reply(text=found[0]) if len(found) == 1 else Reply(problem="off the schema")
        if not asked.schema:
            return Reply(text=text)
        fits = value is not None and jsonschema.Draft202012Validator(asked.schema).is_valid(value)
        return Reply(text=json.dumps(value, ensure_ascii=False)) if fits else Reply(problem="off the schema")


def counted(problems: collections.Counter[str]) -> str:
    said = ", ".join(f"{count:,} {reason}" for reason, count in problems.most_common())
    return said + ". Raise teacher.max_tokens for those that were cut" * bool(problems["cut"])


def problems_in(replies: Sequence[Reply]) -> collections.Counter[str]:
    return collections.Counter(each.problem for each in replies if each.problem)


def _loosely(label: str) -> str:
    return label.strip("\"'`*. ").casefold()
