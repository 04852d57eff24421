"""Reads a rendered turn back, and holds its thought, its text and every call against the row.

This part needs no runtime, so every row gets it. The rehearsal has llama-server's own parsers read some of each kind.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tunecast.data.columns import BadRow
from tunecast.data.thoughts import FIELDS, Form
from tunecast.tokenizer.template import Message

TAKES_TOOLS = " The built-in template takes tools: tokenizer.chat_template=chatml."
NO_FORM = (
    "have a thought, for which the chat template has no place. It is trained in a <think> block, which llama.cpp and "
    "Ollama show as a part of the answer"
)
TEXT_LEFT_OUT = "have text beside a tool call, which the chat template leaves out"
TEXT_AS_THOUGHT = "have text beside a tool call, which the chat template writes as a thought"


class NoTools(BadRow):
    """The template has no place for tools at all."""


class Said(NamedTuple):
    """What an answer holds, whatever its layout."""

    thought: str
    text: str
    calls: list[dict[str, Any]]
    """Each with its `name` and `arguments`."""

    @classmethod
    def of(cls, message: Message) -> "Said":
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        return cls((message.get(FIELDS[0]) or "").strip(), (message.get("content") or "").strip(), calls)


def difference(said: Said, reply: dict[str, Any]) -> str | None:
    """How llama-server's reply differs from what was trained, if it does."""
    read = Said.of(reply["message"])
    calls = [call | {"arguments": _loaded(call["arguments"])} for call in read.calls]
    for part, ours, theirs in zip(("thought", "text", "calls"), said, (*read[:2], calls), strict=True):
        if ours != theirs:
            return f"its {part} {ours!r:.80} came back as {theirs!r:.80}"
    return "it did not stop at the answer's end" if reply["finish_reason"] == "length" else None


def _loaded(arguments: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(arguments)
    return arguments


def check_prompt(prompt: str, new_turns: list[Message], tools: list[Any]) -> None:
    if not all(tool["function"]["name"] in prompt for tool in tools):
        raise NoTools("the chat template leaves out the list of tools." + TAKES_TOOLS)
    for message in new_turns:
        if message["role"] != "assistant" and not _shown(message["content"], prompt):
            raise BadRow(f"the chat template leaves out a {message['role']} turn")


def check_answer(form: Form, prompt: str, answer: str, said: Said) -> tuple[str, ...]:
    """Raises for an answer that teaches something else than the row. Returns the differences that it can bear."""
    remarks = [NO_FORM] if said.thought and not form.known else []
    # A few templates open every answer with a word of their own, which then stands before a <think> block too.
    start = max(0, answer.find(form.opening.strip())) if remarks else 0
    if not (parts := form.split(prompt, answer[start:])):
        raise BadRow("the chat template opens a thought in this answer, and does not close it")
    thought, rest = parts
    if said.calls and said.text and not said.thought and thought == said.text:
        remarks.append(TEXT_AS_THOUGHT)
    elif thought != said.thought:
        raise BadRow(f"its thought does not survive the chat template: it is read back as {thought[:60]!r}")
    elif not _shown(said.text, rest):
        if not said.calls:
            raise BadRow("the chat template leaves out or alters the answer")
        remarks.append(TEXT_LEFT_OUT)
    own = said.text + json.dumps(said.calls, ensure_ascii=False)
    marks = {form.opening.strip(), *([form.closing.strip()] if form.is_think else ()), "<think>"} - {""}
    if any(rest.count(mark) > own.count(mark) for mark in marks):
        raise BadRow("the chat template writes a second thought in this answer")
    _check_calls(rest, said.calls, said.text)
    return tuple(remarks)


def _check_calls(text: str, calls: list[dict[str, Any]], beside: str) -> None:
    """Whatever the syntax, each name, key and value has to be there as often as the calls have it."""
    names = [call["name"] for call in calls]
    if calls and beside and beside in text and beside not in json.dumps(calls, ensure_ascii=False):
        earlier, _, text = text.partition(beside)
        if names[0] in earlier:
            raise BadRow("the chat template writes its text after its tool call, where runtimes drop it")
    if any(text.count(name) < names.count(name) for name in names):
        if names[0] in text:
            raise BadRow(f"the chat template writes only one of a turn's tool calls. Give each a turn.{TAKES_TOOLS}")
        raise NoTools(f"the chat template leaves out a tool call.{TAKES_TOOLS}")
    leaves = [(call["name"], leaf) for call in calls for leaf in _leaves(call["arguments"])]
    spelled = [_spellings(leaf) for _, leaf in leaves]
    for (name, leaf), ways in zip(leaves, spelled, strict=True):
        if sum(map(text.count, ways)) < spelled.count(ways):
            raise BadRow(f"the chat template leaves out or alters {leaf!r:.60} in the call of {name}.{TAKES_TOOLS}")


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from (leaf for key, each in value.items() for leaf in (key, *_leaves(each)))
    elif isinstance(value, list):
        yield from (leaf for each in value for leaf in _leaves(each))
    else:
        yield value


def _spellings(value: Any) -> set[str]:
    if not isinstance(value, str):
        return {json.dumps(value), str(value)}
    value = value.strip()
    return {value, repr(value)[1:-1], *(json.dumps(value, ensure_ascii=way)[1:-1] for way in (False, True))}


def _shown(text: str, where: str) -> bool:
    return any(each in where for each in _spellings(text))
