"""Recognises a row's shape, and turns every shape into one form: messages with tools, or raw text."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tunecast.config.sections import DataSettings
from tunecast.data.columns import BadRow, Pattern, as_text, cell, plain
from tunecast.data.readers.json_rows import too_nested
from tunecast.errors import InputError
from tunecast.tokenizer.template import Message

MAX_TURNS = 500
CHAT_COLUMNS = ("messages", "conversations", "conversation")
PAIRS = (
    ("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response"),
    ("question", "answer"), ("question", "response"), ("input", "output"), ("prompt", "answer"),
)  # fmt: skip
SIDES, MARKS = ("chosen", "rejected"), ("label", "kto tag")
BESIDE_TEXT = {"text", "id", "meta", "metadata", "source", "url", "title", "timestamp", "date", ""}
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "function call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function response", "ipython"), "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any]


@dataclass(frozen=True)
class Columns:
    """The settings that say how to read a row."""

    system: str | None = None
    prompt: str | None = None
    response: str | None = None
    text: str | None = None
    image: str | None = None

    @classmethod
    def of(cls, settings: DataSettings) -> "Columns":
        return cls(settings.system, settings.prompt, settings.response, settings.text, settings.image)


class Shapes:
    def __init__(self, settings: Columns) -> None:
        self.system = settings.system
        given = {"prompt": settings.prompt, "response": settings.response, "text": settings.text}
        self.patterns = {name: Pattern(f"data.{name}", text) for name, text in given.items() if text}
        self.image = Pattern("data.image", settings.image) if settings.image else None
        if self.image and not self.image.fields:
            raise InputError(f'data.image names no column. Put one in braces, as in "{{{settings.image}}}".')
        for name, pattern in self.patterns.items():
            # Every image may be asked the same.
            if not pattern.fields and not (self.image and name == "prompt"):
                raise InputError(f'{pattern.setting} names no column. Put one in braces, as in "{{{given[name]}}}".')

    def fits(self, names: Iterable[str]) -> bool:
        known = set(map(plain, names))
        if self.image and self.image.missing(known):
            return False
        if self.patterns:
            return not any(pattern.missing(known) for pattern in self.patterns.values())
        # A `text` column beside others is more often a table to be mapped than text to be learned.
        raw = "text" in known and known <= BESIDE_TEXT
        return raw or bool(known & set(CHAT_COLUMNS)) or any(known >= set(pair) for pair in PAIRS)

    def misfit(self, names: Iterable[str], file: str) -> InputError:
        names = [" ".join(name.split()) for name in names]
        columns = f"Its columns are: {', '.join(name[:40] for name in names[:30])}."
        for pattern in (*self.patterns.values(), *filter(None, [self.image])):
            if missing := pattern.missing(names):
                return InputError(f"{pattern.setting} uses {{{missing[0]}}}, but {file} has no such column.\n{columns}")
        if set(map(plain, names)) >= set(SIDES):
            return InputError(f"{file}: {_for_a_phase('it holds chosen and rejected answers', 'dpo')}")
        first, last = (names or ["question"])[0][:40], (names or ["answer"])[-1][:40]
        return InputError(
            f"{file} is in no known chat format. {columns}\n"
            f'Map them, as in data.prompt: "{{{first}}}" and data.response: '
            f'"{{{last}}}", or set data.text for raw text.'
        )

    def read(self, row: Any) -> Conversation | str:
        if not isinstance(row := as_object(row), dict):
            raise BadRow("it is not an object with named fields")
        if all(isinstance(value, str) and plain(value) == plain(name) for name, value in row.items()):
            raise BadRow("it repeats the header" if row else "it is empty")
        if "text" in self.patterns:
            return self.patterns["text"].fill(row)
        if self.patterns:
            asked, answered = self.patterns["prompt"].fill(row), self.patterns["response"].fill(row)
            return self._finish([_turn("user", asked), _turn("assistant", answered)], None, None)
        self._refuse_preferences(row)
        given = {plain(name) for name, value in row.items() if value not in (None, "")}
        named = set(map(plain, row))
        if column := next((name for name in CHAT_COLUMNS if name in given), None):
            turns = _structure(cell(row, column), column)
        elif pair := next((pair for names in (given, named) for pair in PAIRS if names >= set(pair)), None):
            turns = _pair(row, *pair)
        elif as_text(cell(row, "text")).strip() and given <= BESIDE_TEXT:
            return as_text(cell(row, "text"))
        else:
            raise BadRow(f"it has no messages, prompt and answer, or text; its fields are {', '.join(row)[:200]}")
        system = cell(row, "system") or cell(row, "system prompt")
        return self._finish(turns, system, cell(row, "tools") or cell(row, "functions"))

    def _refuse_preferences(self, row: dict[str, Any]) -> None:
        if all(cell(row, side) for side in SIDES):
            raise InputError(_for_a_phase("it holds chosen and rejected answers", "dpo"))
        marks = {as_text(cell(row, name)).strip().lower() for name in MARKS}
        if "false" in marks or ("0" in marks and cell(row, "completion")):
            raise InputError(_for_a_phase("it holds answers that are marked as bad", "kto"))

    def _finish(self, turns: list[Any], system: Any, tools: Any) -> Conversation:
        if len(turns) > MAX_TURNS:
            raise BadRow(f"it has {len(turns):,} turns, and the limit is {MAX_TURNS}")
        messages = [_message(turn) for turn in turns]
        if not any(message["role"] == "assistant" and "untrained" not in message for message in messages):
            raise BadRow("it has no assistant turn to train on")
        if messages[0]["role"] == "system" and not messages[0]["content"].strip():
            del messages[0]
        if messages[0]["role"] != "system" and (opening := as_text(system) or self.system):
            messages.insert(0, _turn("system", opening))
        if messages[0]["role"] == "assistant":
            raise BadRow("it starts with an answer, so there is no prompt")
        _link_calls(messages)
        return Conversation(messages, read_tools(tools) if tools else [])


def _for_a_phase(found: str, method: str) -> str:
    return (
        f"{found}, which plain training cannot learn from. Name the file in a phase instead:\n"
        f"  phases:\n    - method: {method}\n      data: FILE"
    )


def read_tools(tools: Any) -> list[Message]:
    return [_tool(tool) for tool in _structure(tools, "tools")]


def left_open(value: Any, column: str, answer: str) -> list[Any]:
    """A row's turns, with `answer` after them unless they end in one."""
    turns = _structure(value, column)
    return turns + ([_turn("assistant", answer)] if not turns or _message(turns[-1])["role"] != "assistant" else [])


def as_object(row: Any) -> Any:
    """A row may be a bare list of messages."""
    return {"messages": row} if _are_turns(row) else row


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def parsed(value: Any, what: str) -> Any:
    """Tables, and some JSON files, hold structured values as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        if too_nested(found := json.loads(value)):
            raise RecursionError
    except ValueError as error:
        raise BadRow(f"{what} is not valid JSON: {error}") from error
    except RecursionError as error:
        raise BadRow(f"{what} is nested too deeply") from error
    return found


def _structure(value: Any, what: str) -> list[Any]:
    if not isinstance(value := parsed(value, what), list):
        raise BadRow(f"{what} is not a list")
    return value


def _pair(row: Mapping[str, Any], question: str, answer: str) -> list[Any]:
    asked, answered = cell(row, question), cell(row, answer)
    if all(isinstance(each, str) and re.match(r'\[\s*\{\s*"(role|content)"', each) for each in (asked, answered)):
        asked, answered = parsed(asked, question), parsed(answered, answer)
    turns = []
    for earlier in _structure(cell(row, "history") or [], "history"):
        if not (isinstance(earlier, list) and len(earlier) == 2):
            raise BadRow("history is not a list of [question, answer] pairs")
        turns += [_turn("user", earlier[0]), _turn("assistant", earlier[1])]
    if _are_turns(asked):
        # In this shape only the completion is the model's to learn.
        turns += [{**turn, "weight": 0} for turn in asked]
    else:
        extra = as_text(cell(row, "input") or cell(row, "context")) if question != "input" else ""
        if not (text := "\n".join(part for part in (as_text(asked), extra) if part.strip())):
            raise BadRow(f"{question} is empty")
        turns.append(_turn("user", text))
    reasoning = {name: cell(row, name) for name in REASONING}
    return turns + (answered if _are_turns(answered) else [_turn("assistant", as_text(answered)) | reasoning])


def _are_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "role" in each for each in value)


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise BadRow("a turn is not an object with a role and content")
    turn = {key.strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = plain(as_text(turn.get("role", turn.get("from"))))
    if speaker not in ROLES:
        raise BadRow(f"a turn has the role {speaker[:40]!r}, which is not system, user, assistant or tool")
    message = _turn(ROLES[speaker], _content(turn.get("content", turn.get("value"))))
    calls = turn.get("tool_calls") or turn.get("function_call")
    # ShareGPT's `function` is the call, while OpenAI's older `function` role is the result.
    if speaker == "function call" or (speaker == "function" and "from" in turn):
        calls, message = message["content"], _turn("assistant", "")
    if message["role"] == "tool":
        return message | {key: as_text(turn[key]) for key in ("name", "tool_call_id") if key in turn}
    if message["role"] == "user" and not message["content"].strip():
        raise BadRow("a user turn is empty")
    if message["role"] != "assistant":
        return message
    if calls:
        calls = parsed(calls, "a tool call")
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif not message["content"].strip():
        raise BadRow("an answer is empty")
    if reasoning := next((as_text(turn[key]) for key in REASONING if turn.get(key)), None):
        message["reasoning_content"] = message["thinking"] = reasoning
    return message | ({"untrained": True} if turn.get("weight") == 0 else {})


def _content(content: Any) -> str:
    if not (isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)):
        return as_text(content)
    if other := [part["type"] for part in content if not isinstance(part.get("text"), str)]:
        raise BadRow(f"it has a content part of type {other[0]}, which this model cannot take")
    return "".join(part["text"] for part in content)


def _function(value: Any, what: str) -> dict[str, Any]:
    function = (value.get("function") or value) if isinstance(value, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow(f"{what} has no function name")
    return function


def _call(call: Any) -> Message:
    function = _function(call, "a tool call")
    arguments = parsed(function.get("arguments") or function.get("parameters") or {}, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments are not an object")
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _tool(tool: Any) -> Message:
    """With the keys, and in the order, that llama-server gives to a template."""
    function = _function(parsed(tool, "a tool"), "a tool")
    parameters = parsed(function.get("parameters") or {}, "a tool's parameters")
    described = {
        "name": function["name"],
        "description": function.get("description") or "",
        "parameters": parameters,
    }
    return {"type": "function", "function": described}


def _link_calls(messages: list[Message]) -> None:
    """Number the calls, and tie each result to its call. Mistral's templates insist on ids of nine characters."""
    waiting: list[tuple[Any, Message]] = []
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            count += 1
            waiting.append((call["id"], call))
            if not (isinstance(call["id"], str) and len(call["id"]) == 9 and call["id"].isalnum()):
                call["id"] = f"call{count:05d}"
        if message["role"] == "tool" and waiting:
            index = next((at for at, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")), 0)
            call = waiting.pop(index)[1]
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
