"""Finds each answer's text under any chat template, together with the prompt that inference would build for it."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tunecast.data import round_trip
from tunecast.data.columns import BadRow
from tunecast.data.shapes import Conversation
from tunecast.data.thoughts import FIELDS, THOUGHT, Form, form_of, without_thought
from tunecast.tokenizer.chat import ANSWER, Turns
from tunecast.tokenizer.template import Message, Rejected


class ThinkingOff(BadRow):
    def __init__(self, switch: str) -> None:
        super().__init__(f"it has reasoning, but thinking is off: set tokenizer.template_args.{switch}=true")
        self.switch = switch


@dataclass(frozen=True)
class Exchange:
    index: int
    """Of the answer among the messages."""
    prompt: str
    answer: str
    """With its terminator."""
    terminator: str
    before: list[Message]
    """The earlier turns, as a client would send them."""
    said: round_trip.Said
    remarks: tuple[str, ...] = ()
    """How the row differs from what is trained, where it is trained all the same."""


def exchanges(turns: Turns, conversation: Conversation) -> Iterator[Exchange]:
    form, tools, seen = form_of(turns), conversation.tools, 0
    # Templates take a <think> block out of an earlier turn themselves, or are meant to keep it.
    messages = [each if form.is_think else _apart(form, each) for each in conversation.messages]
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and "untrained" not in message:
            try:
                prompt = render(turns, messages[:index], tools, prompt=True)
                round_trip.check_prompt(prompt, messages[seen:index], tools)
                found = _exchange(turns, form, messages[:index], message, tools, prompt)
            except Rejected as error:
                raise BadRow(str(error)) from error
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
    """With calls' arguments as text for a template that joins them to text, or would print them as Python does."""
    messages = list(map(form_of(turns).in_prompts, messages))
    try:
        text = turns.render(messages, tools, prompt)
    except Rejected as error:
        if not isinstance(error.__cause__, TypeError):
            raise
    else:
        given = (call["function"]["arguments"] for each in messages for call in each.get("tool_calls", ()))
        if not any(arguments and repr(arguments) in text for arguments in given):
            return text
    return turns.render(with_text_arguments(messages), tools, prompt)


def _apart(form: Form, message: Message) -> Message:
    """With a thought that its text holds moved to the fields for one."""
    if message["role"] != "assistant" or not (written := form.written_in(message["content"])):
        return message
    thought, own = written[0], message.get(FIELDS[0], "").strip()
    if thought and own and thought != own:
        raise BadRow("an answer has two different thoughts, one in its text and one in a field")
    return (
        without_thought(message)
        | {"content": written[1]}
        | dict.fromkeys(FIELDS if own or thought else (), own or thought)
    )


def _exchange(
    turns: Turns, form: Form, before: list[Message], message: Message, tools: list[Any], prompt: str
) -> Exchange:
    """The first way of writing the answer that reads back as the row has it."""
    said = round_trip.Said.of(_apart(form, message))
    if form.known and said.text.startswith((form.opening.strip() or "<think>", "<think>")):
        raise BadRow("an answer opens a thought, and does not close it")
    if said.thought and form.known and (form.switch or form.is_closed(prompt)):
        raise ThinkingOff("enable_thinking" if "enable_thinking" in turns.source else "thinking")
    problem = None
    for written in _ways(turns, form, before, message, tools, prompt):
        answer, terminator = _terminated(turns, written, said)
        try:
            remarks = round_trip.check_answer(form, prompt, answer.removesuffix(terminator), said)
        except BadRow as error:
            problem = error
            continue
        sent = [{key: value for key, value in each.items() if key != "untrained"} for each in before]
        return Exchange(len(before), prompt, answer, terminator, sent, said, remarks)
    assert problem
    raise problem


def _ways(
    turns: Turns, form: Form, before: list[Message], message: Message, tools: list[Any], prompt: str
) -> Iterator[str]:
    """As the template writes the turn, and then put together from its parts.

    A template often shows a finished turn differently from one that is about to be written.
    """
    apart = _apart(form, message)
    thought, bare = apart.get(FIELDS[0], "").strip(), without_thought(apart)
    if follows := (whole := render(turns, [*before, message], tools)).startswith(prompt):
        yield whole[len(prompt) :]
    is_open = form.is_open(prompt)
    if (thought or is_open) and (follows or not form.is_think):
        with contextlib.suppress(Rejected):
            if THOUGHT in (marked := render(turns, [*before, form.carrying(bare, THOUGHT)], tools)):
                yield ("" if is_open else form.opening) + thought + marked.rpartition(THOUGHT)[2]
    opening, closing = form.opening, form.closing
    if form.is_think:
        opening, closing = f"{opening.strip()}\n", f"\n{closing.strip()}\n\n"
    for body in _bodies(turns, form, before, bare, tools, prompt):
        # Where a thought is only text, it follows whatever opens the text.
        lead = body.partition(bare["content"].strip())[0] if not (form.known or "tool_calls" in bare) else ""
        if is_open or thought:
            lead = lead if lead.strip() else ""
            rest = _after_empty_thought(form, body[len(lead) :])
            body = lead + ("" if is_open else opening) + thought + closing + rest
        yield body


def _bodies(
    turns: Turns, form: Form, before: list[Message], message: Message, tools: list[Any], prompt: str
) -> Iterator[str]:
    """Some templates write a turn's text after its calls, and some show calls only where there is no text at all."""
    yield _body(turns, form, before, message, tools, prompt)
    for empty in ("", None) if "tool_calls" in message else ():
        with contextlib.suppress(Rejected):
            yield message["content"] + _body(turns, form, before, message | {"content": empty}, tools, prompt)


def _body(turns: Turns, form: Form, before: list[Message], message: Message, tools: list[Any], prompt: str) -> str:
    """What the template writes for a turn that has no thought."""
    # Once a turn is answered, some templates drop the thoughts before it, and the text beside calls with them.
    plain = [without_thought(each) | ({"content": ""} if "tool_calls" in each else {}) for each in before]
    for earlier in (before, plain):
        asked, whole = render(turns, earlier, tools, prompt=True), render(turns, [*earlier, message], tools)
        if whole.startswith(asked):
            return whole[len(asked) :]
    header = asked.rpartition(form.opening.strip())[0] if form.opening.strip() and not form.is_think else ""
    if header and (form.is_open(asked) or form.is_closed(asked)) and whole.startswith(header):
        return _after_empty_thought(form, whole[len(header) :])
    opening = render(turns, [*earlier, {"role": "assistant", "content": ANSWER}], tools).rpartition(ANSWER)[0]
    start = len(os.path.commonprefix([whole, opening]))
    start = next(
        (found.start() for found in turns.marker.finditer(whole) if found.start() < start < found.end()), start
    )
    last = before[-1]["content"].strip()
    if last and last in prompt and last not in whole[:start] and last in whole:
        raise BadRow("the chat template lays out the prompt differently once it is answered")
    # A space that the template puts before an answer belongs to the answer's first token.
    return whole[start - (whole[start - 1 : start] == " " and not prompt[-1:].isspace()) :]


def _after_empty_thought(form: Form, body: str) -> str:
    rest = body.lstrip().removeprefix(form.opening.strip()).lstrip()
    return rest.removeprefix(form.closing.strip()).lstrip("\n") if rest.startswith(form.closing.strip()) else body


def _terminated(turns: Turns, answer: str, said: round_trip.Said) -> tuple[str, str]:
    """The answer up to the token that ends it, and that token. A call may have one of its own."""
    end, at = turns.end_of_turn, 0
    for part in (said.thought, said.text, *(call["name"] for call in said.calls)):
        at = answer.index(part, at) + len(part) if part in answer[at:] else at
    if end in answer[at:]:
        return answer[: answer.index(end, at) + len(end)], end
    markers = turns.marker.findall(answer)
    if said.calls and markers and answer.rstrip().endswith(markers[-1]) and "|" in markers[-1]:
        return answer.rstrip(), markers[-1]
    return answer + end, end
