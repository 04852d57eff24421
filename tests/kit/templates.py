"""llama.cpp's chat templates, which come without tokenizers, with special tokens guessed from their text."""

import datetime
import re

from kit import vocabularies

from tunecast.tokenizer import template_edits
from tunecast.tokenizer.chat import Turns

CHAT = [
    {"role": "system", "content": "Keep it short."},
    {"role": "user", "content": "First question?"},
    {"role": "assistant", "content": "Reply number one."},
    {"role": "user", "content": "Second question?"},
    {"role": "assistant", "content": "Reply number two."},
]
PROPERTIES = {"place": {"type": "string", "description": 'A "city" <or> town, & more'}, "days": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["place"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Forecast: é, ✓", "parameters": PARAMETERS}}
]
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "get_weather", "arguments": {"place": "Oslo, {N}: <x>", "days": 2}},
}
TOOL_CHAT = [
    *CHAT[:2],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call00001", "name": "get_weather", "content": 'It is "minus three" <C>'},
    CHAT[4],
]
_MARKER = r"<\|[\w:.]+\|?>|<\w+\|>|<｜[^｜]+｜>|</?[\w:]+>|\[/?[A-Z_]{3,}\]|\[e~\[|\]~!?b[\[\]]|〈\|EOS\|〉"


def markers(source):
    return sorted(set(re.findall(_MARKER, source)) | {"<s>", "</s>"})


def pinned_turns(name, **switches):
    source = vocabularies.template(name)
    # Cohere's templates end every text with the opening of an answer, so their EOS cannot be guessed from that.
    roles = {"bos_token": "<s>", "eos_token": "<|END_OF_TURN_TOKEN|>" if "END_OF_TURN_TOKEN" in source else "</s>"}
    return Turns(template_edits.pin(source, roles, switches, datetime.date(2024, 7, 26))[0], roles, markers(source))


def all_names():
    """llama.cpp's and TRL's, but for the copies that TRL marks up for its own trainer."""
    theirs = [
        f"trl/{path.stem}" for path in vocabularies.trl_templates().glob("*.jinja") if "_training" not in path.stem
    ]
    return sorted(path.stem for path in (vocabularies.source_models() / "templates").glob("*.jinja")) + sorted(theirs)


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*places, text="", **more):
    """A turn with a call for each place, and the calls' results."""
    calls = [{"function": {"name": "get_weather", "arguments": {"place": each, "days": 2}}} for each in places]
    return [answer(text, tool_calls=calls, **more), *({"role": "tool", "content": f"{len(each)} C"} for each in places)]


KINDS = {
    "plain": [user("Where?"), answer("Leeds.")],
    "several turns": CHAT,
    "thought": [
        user("Where?"),
        answer("Leeds.", reasoning="Look it up."),
        user("Sure?"),
        answer("Yes.", thinking="So."),
    ],
    "thought in the text": [user("Where?"), answer("<think>\nLook it up.\n</think>\n\nLeeds.")],
    "call": [user("Cold?"), *calling("Oslo"), answer("Very.")],
    "two calls": [user("Cold?"), *calling("Oslo", "Tromsø"), answer("Very.")],
    "text beside a call": [user("Cold?"), *calling("Oslo", text="Let me see."), answer("Very.")],
    "thought and call": [user("Cold?"), *calling("Oslo", thinking="Ask it."), answer("Very.", thinking="Say so.")],
}
THINKING = {"enable_thinking": True, "thinking": True}
