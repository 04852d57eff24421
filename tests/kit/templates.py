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
    source, roles = vocabularies.template(name), {"bos_token": "<s>", "eos_token": "</s>"}
    return Turns(template_edits.pin(source, roles, switches, datetime.date(2024, 7, 26))[0], roles, markers(source))
