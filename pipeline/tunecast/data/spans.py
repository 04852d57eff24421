"""Finds each answer's text under any chat template, together with the prompt that inference would build for it."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tunecast.data.columns import BadRow
from tunecast.data.shapes import Conversation
from tunecast.tokenizer.chat import ANSWER, Turns
from tunecast.tokenizer.template import Message, Rejected

_OPEN_THOUGHT = re.compile(r"<((?:\w+:)?think)>\s*$")
_CLOSED_THOUGHT = re.compile(r"</(\w+:)?think>\s*$")
_INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


@dataclass(frozen=True)
class Exchange:
    index: int
    """Of the answer among the messages."""
    prompt: str
    answer: str
    """With its terminator."""
    terminator: str


def exchanges(turns: Turns, conversation: Conversation) -> Iterator[Exchange]:
    messages, seen = conversation.messages, 0
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and "untrained" not in message:
            try:
                found = _exchange(turns, messages[: index + 1], conversation.tools)
            except Rejected as error:
                raise BadRow(str(error)) from error
            _nothing_lost(found, messages[seen : index + 1], conversation.tools)
            seen = index + 1
            yield found


def with_text_arguments(messages: list[Message]) -> list[Message]:
    """Messages as the OpenAI API carries them, which is also what some templates expect."""

    def converted(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    return [
        {**message, "tool_calls": list(map(converted, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def render(turns: Turns, messages: list[Message], tools: list[Any], prompt: bool = False) -> str:
    try:
        return turns.render(messages, tools, prompt)
    except Rejected as error:
        if not isinstance(error.__cause__, TypeError):
            raise
        return turns.render(with_text_arguments(messages), tools, prompt)


def _exchange(turns: Turns, messages: list[Message], tools: list[Any]) -> Exchange:
    *before, message = messages
    prompt = render(turns, before, tools, prompt=True)
    whole = render(turns, messages, tools)
    inline = _INLINE_THOUGHT.fullmatch(message["content"])
    reasoning = (message.get("reasoning_content") or (inline[1] if inline else "")).strip()
    if whole.startswith(prompt) and reasoning in whole[len(prompt) :]:
        answer = whole[len(prompt) :]
    else:
        # The template shows a finished turn differently from one that is about to be written.
        bare = {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}
        bare["content"] = inline[2] if inline else message["content"]
        answer = _with_thought(prompt, reasoning, _body(turns, [*before, bare], tools, prompt))
    return Exchange(len(before), prompt, *_terminated(turns, answer, "tool_calls" in message))


def _body(turns: Turns, messages: list[Message], tools: list[Any], prompt: str) -> str:
    whole = render(turns, messages, tools)
    opening = render(turns, [*messages[:-1], {"role": "assistant", "content": ANSWER}], tools).rpartition(ANSWER)[0]
    if whole.startswith(prompt) and len(opening) <= len(prompt):
        return whole[len(prompt) :]
    start = len(os.path.commonprefix([whole, opening]))
    start = next(
        (found.start() for found in turns.marker.finditer(whole) if found.start() < start < found.end()), start
    )
    last = messages[-2]["content"].strip()
    if last and last in prompt and last not in whole[:start] and last in whole:
        raise BadRow("the chat template lays out the prompt differently once it is answered")
    # A space that the template puts before an answer belongs to the answer's first token.
    return whole[start - (whole[start - 1 : start] == " " and not prompt[-1:].isspace()) :]


def _with_thought(prompt: str, reasoning: str, body: str) -> str:
    if opened := _OPEN_THOUGHT.search(prompt):
        return f"{reasoning}\n</{opened[1]}>\n\n{body}"
    if reasoning and _CLOSED_THOUGHT.search(prompt):
        raise BadRow("it has reasoning, but thinking is off: set tokenizer.template_args.enable_thinking=true")
    return f"<think>\n{reasoning}\n</think>\n\n{body}" if reasoning else body


def _terminated(turns: Turns, answer: str, calls_tools: bool) -> tuple[str, str]:
    """The answer up to the token that ends it, and that token."""
    end = turns.end_of_turn
    if end in answer:
        return answer[: answer.rindex(end) + len(end)], end
    markers = turns.marker.findall(answer)
    if calls_tools and markers and answer.rstrip().endswith(markers[-1]) and "|" in markers[-1]:
        return answer.rstrip(), markers[-1]
    return answer + end, end


def _nothing_lost(found: Exchange, messages: list[Message], tools: list[Any]) -> None:
    def shown(text: str, where: str) -> bool:
        text = text.strip()
        return text in where or any(json.dumps(text, ensure_ascii=way)[1:-1] in where for way in (False, True))

    *before, answer = messages
    advice = " The built-in template takes tools: tokenizer.chat_template=chatml."
    if not all(tool["function"]["name"] in found.prompt for tool in tools):
        raise BadRow("the chat template leaves out the list of tools." + advice)
    if not all(call["function"]["name"] in found.answer for call in answer.get("tool_calls", ())):
        raise BadRow("the chat template leaves out a tool call." + advice)
    for message in before:
        if message["role"] != "assistant" and not shown(message["content"], found.prompt):
            raise BadRow(f"the chat template leaves out a {message['role']} turn")
    if "tool_calls" not in answer and not shown(answer["content"].rpartition("</think>")[2], found.answer):
        raise BadRow("the chat template leaves out or alters the answer")
