"""Learns a Jinja chat template's layout by rendering marked conversations, so that it can be written in Go's language.

A prompt is taken as a row of items (a user's text, an answer, a tool call, a tool's result) with fixed text in the
gaps. If the same gap ever holds two different texts, the template has no such layout, and none is written.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunecast.data.thoughts import FIELDS, form_of
from tunecast.tokenizer.chat import Turns
from tunecast.tokenizer.template import Message, Rejected

SYSTEM, TOOLS = "QsystemQ", "QtoolsQ"
JSON_STYLES: dict[str, dict[str, Any]] = {
    "spaced": {},
    "indented": {"indent": 4},
    "compact": {"separators": (",", ":")},
}
# u: user, a: answer, c: one call, C: two calls, b: a call with text beside it, t: a tool's result.
_PLAIN = ("u", "uau", "uauau", "uauauau")
_WITH_CALLS = (
    "uct",
    "uctau",
    "uctct",
    "uCtt",
    "ubt",
    "uauct",
    "uctauct",
    "uauctauau",
    "uCttau",
    "ubtau",
    "uctctau",
)


class Inexpressible(Exception):
    pass


class Gap(NamedTuple):
    before: str
    after: str
    system: bool
    tools: bool
    last_user: bool
    """Whether the item after the gap is the last user turn."""
    last: bool
    """Whether it is in the last message."""


@dataclass
class Layout:
    gaps: dict[Gap, str] = field(default_factory=dict)
    items: dict[str, list[str]] = field(default_factory=dict)
    """For each kind of item, its fields at the even places, and the text between them at the odd ones."""
    forms: dict[str, str] = field(default_factory=dict)
    """How each kind's text is written: raw, trim or json. For `arguments` and `tools`, a JSON style."""
    between_tools: str = ""
    text_beside_calls: bool = False
    keeps_thoughts: dict[bool, bool] = field(default_factory=dict)
    """Whether a prompt shows an earlier answer's thought, by whether that answer follows the last user turn."""

    def learn(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        if table.setdefault(key, value) != value:
            raise Inexpressible("its text between turns depends on more than their roles")


def _tool(number: int) -> dict[str, Any]:
    properties = {"key": {"type": "string", "description": "A key"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    return {
        "type": "function",
        "function": {"name": f"listed{number}", "description": "Looks up", "parameters": parameters},
    }


def _conversation(shape: str, thinks: bool = False) -> tuple[list[Message], list[tuple[str, int, dict[str, Any]]]]:
    """Messages, and their items: each with its kind, its message's place, and its marked fields."""
    messages: list[Message] = []
    items: list[tuple[str, int, dict[str, Any]]] = []
    for place, letter in enumerate(shape):
        kind = {"u": "user", "t": "tool"}.get(letter, "assistant")
        message: Message = {"role": kind, "content": "" if letter in "cC" else f"Qtext{place}Q"}
        extra = {"id": f"Qresul{place:02d}Q", "name": f"Qfrom{place}Q"} if letter == "t" else {}
        message |= {"tool_call_id": extra["id"], "name": extra["name"]} if extra else {}
        if thinks and kind == "assistant":
            message |= dict.fromkeys(FIELDS, f"Qthought{place}Q")
            items.append(("thought", place, {"content": message[FIELDS[0]]}))
        if message["content"]:
            items.append((kind, place, {"content": message["content"], **extra}))
        for number in range({"c": 1, "b": 1, "C": 2}.get(letter, 0)):
            function = {
                "name": f"Qname{place}{number}Q",
                "arguments": {"key": f"Qvalue{place}{number}Q", "more": [1, 2]},
            }
            call = {"id": f"Qcall{place:02d}{number}Q", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
            items.append(("call", place, {"id": call["id"], **function}))
        messages.append(message)
    return messages, items


def learn(turns: Turns, with_tools: bool, with_thoughts: bool = False) -> Layout:
    layout = Layout()
    cases = [(shape, False) for shape in _PLAIN] + [(shape, True) for shape in (*_PLAIN, *_WITH_CALLS) if with_tools]
    for (shape, tools), system, thinks in itertools.product(cases, (False, True), sorted({False, with_thoughts})):
        messages, items = _conversation(shape, thinks)
        messages = list(map(form_of(turns).in_prompts, messages))
        try:
            text = _render(layout, turns, ([{"role": "system", "content": SYSTEM}] if system else []) + messages, tools)
        except Rejected as error:
            if shape in ("u", "uau", "uct") and not (system or thinks):
                raise Inexpressible(str(error)) from error
            continue
        at, before = 0, "start"
        for kind, place, start, end in _locate(layout, text, items, shape):
            if start < at:
                raise Inexpressible("it reorders the turns")
            gap = Gap(before, kind, system, tools, place == shape.rindex("u"), place == len(shape) - 1)
            layout.learn(layout.gaps, gap, text[at:start])
            at, before = end, kind
        layout.learn(layout.gaps, Gap(before, "end", system, tools, False, False), text[at:])
    if any(re.search(r"Q(text|thought|name|value|call|resul|from)\d|listed\d", text) for text in layout.gaps.values()):
        raise Inexpressible("it repeats or rewrites a part of a message")
    _learn_forms(layout, turns, with_tools)
    return layout


def _render(layout: Layout, turns: Turns, messages: list[Message], with_tools: bool) -> str:
    """With the list of tools replaced by its mark."""
    tools = [_tool(1), _tool(2)] if with_tools else None
    text = turns.render(messages, tools, prompt=True)
    if not tools:
        return text
    for style, options in JSON_STYLES.items():
        first, second = (re.escape(json.dumps(tool, **options)) for tool in tools)
        if found := re.search(f"{first}(.*?){second}", text, re.DOTALL):
            layout.forms["tools"], layout.between_tools = style, found[1]
            return text[: found.start()] + TOOLS + text[found.end() :]
    raise Inexpressible("it does not list tools as plain JSON")


def _locate(
    layout: Layout, text: str, items: list[tuple[str, int, dict[str, Any]]], shape: str
) -> Iterator[tuple[str, int, int, int]]:
    for kind, place, fields in items:
        spans = []
        for name, value in fields.items():
            written = value
            if name == "arguments":
                styles = (style for style, options in JSON_STYLES.items() if json.dumps(value, **options) in text)
                layout.learn(layout.forms, "arguments", next(styles, ""))
                if not layout.forms["arguments"]:
                    raise Inexpressible("it does not write a call's arguments as plain JSON")
                written = json.dumps(value, **JSON_STYLES[layout.forms["arguments"]])
            spans += [(text.index(written), text.index(written) + len(written), name)] if written in text else []
        if kind == "thought":
            layout.learn(layout.keeps_thoughts, place > shape.rindex("u"), bool(spans))
            if not spans:
                continue
        if kind == "assistant" and shape[place] == "b":
            layout.text_beside_calls = bool(spans)
            if not spans:
                continue
        if not any(name in ("content", "arguments") for *_, name in spans):
            raise Inexpressible(f"it leaves out a {kind} turn")
        spans.sort()
        parts = [spans[0][2]]
        for (_, end, _), (start, _, name) in itertools.pairwise(spans):
            parts += [text[end:start], name]
        layout.learn(layout.items, kind, parts)
        yield kind, place, spans[0][0], spans[-1][1]


def _learn_forms(layout: Layout, turns: Turns, with_tools: bool) -> None:
    """Whether a text is written as it is, trimmed, or escaped as JSON."""
    messages = [{"role": "system", "content": SYSTEM}, *_conversation("uauct" if with_tools else "uau")[0]]
    tools = [_tool(1)] if with_tools else None
    for kind in ("system", "user", "assistant", "tool")[: 4 if with_tools else 3]:
        # Some templates show a system prompt only when a user has the last word.
        asked = messages if kind == "tool" else messages[:4]
        message = next(each for each in reversed(asked) if each["role"] == kind)
        mark, marked = message["content"], f' {message["content"]}"\t. '
        try:
            plain = turns.render(asked, tools, prompt=True)
            text = turns.render(
                [{**each, "content": marked} if each is message else each for each in asked], tools, prompt=True
            )
        except Rejected:
            layout.forms[kind] = "raw"
            continue
        written = {
            "raw": marked,
            "trim": marked.strip(),
            "json": json.dumps(marked)[1:-1],
            "end": marked.rstrip(),
            "start": marked.lstrip(),
        }
        form = next((form for form, value in written.items() if plain.replace(mark, value) == text), None)
        if form is None:
            raise Inexpressible(f"it rewrites the text of a {kind} turn")
        layout.forms[kind] = form
