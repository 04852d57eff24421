"""Builds settings into a template's own text, so that every runtime renders it as training did."""

import datetime
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from tunecast.errors import InputError
from tunecast.tokenizer.template import Rejected, literal, render

NAMED = ("plain", "chatml")
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_HELLO = [{"role": "user", "content": "Hello"}]
_SYSTEM_INTO_USER = (
    '{%- if messages|length > 1 and messages[0]["role"] == "system" %}'
    '{%- set messages = [{"role": "user", "content": messages[0]["content"] + "\\n\\n" + messages[1]["content"]}]'
    " + messages[2:] %}{%- endif %}"
)
_NO_TOOLS = "{%- if tools is not defined or not tools %}{%- set tools = none %}{%- endif %}"


def named(name: str, with_bos: bool) -> str:
    text = resources.files(__package__).joinpath("templates", f"{name}.jinja").read_text(encoding="utf-8")
    return ("{{- bos_token }}" if with_bos else "") + text


def pin(
    source: str, roles: Mapping[str, str], arguments: Mapping[str, bool | int | str], date: datetime.date
) -> tuple[str, list[str]]:
    """The template with its switches set, its clock stopped, and a place for a system prompt."""
    notes = []
    fixed = dict(arguments)
    if "strftime_now" in source or "date_string" in source:
        source = _CLOCK.sub(lambda call: literal(date.strftime(call[2])), source)
        # Such templates test for the function first, and llama.cpp passes `date_string` on its own.
        source = re.sub(r"strftime_now is defined", "true", source)
        if "date_string" in source:
            fixed.setdefault("date_string", date.strftime("%d %b %Y"))
    source = _set(fixed) + _guarded(source, bool(fixed))

    def attempt(messages: list[dict[str, str]], opening: str = "", **variables: Any) -> str | None:
        try:
            return render(opening + source, roles, messages, prompt=True, **variables)
        except Rejected:
            return None

    # transformers passes None where there are no tools, and llama-server passes nothing.
    if not attempt(_HELLO) and attempt(_HELLO, _NO_TOOLS):
        source = _NO_TOOLS + _guarded(source)
    # llama-server turns thinking on unless told otherwise, while transformers leaves the switch undefined.
    if (unset := attempt(_HELLO)) != (on := attempt(_HELLO, enable_thinking=True)):
        thinks = bool(on) and unset != attempt(_HELLO, enable_thinking=False)
        source = _set({"enable_thinking": thinks}) + _guarded(source)
    if attempt(_HELLO) and "Be brief" not in (attempt([{"role": "system", "content": "Be brief"}, *_HELLO]) or ""):
        source = _SYSTEM_INTO_USER + _guarded(source)
        notes.append("The chat template has no system turn, so a system prompt opens the first user turn.")
    return source, notes


def with_thinking(source: str) -> str:
    """A pinned template with its thinking switched on, if it was off."""
    return source.replace(_set({"enable_thinking": False}), _set({"enable_thinking": True}))


def with_default_system(source: str, system: str) -> str:
    return (
        '{%- if not messages or messages[0]["role"] != "system" %}'
        f'{{%- set messages = [{{"role": "system", "content": {literal(system)}}}] + messages %}}{{%- endif %}}'
    ) + _guarded(source)


def as_plain_jinja(source: str) -> str:
    """`{% generation %}` is transformers' own tag. A block that always runs has the same text and white space."""
    return _GENERATION.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)


def _set(variables: Mapping[str, bool | int | str]) -> str:
    return "".join(f"{{%- set {name} = {literal(value)} %}}" for name, value in variables.items())


def _guarded(source: str, after_block: bool = True) -> str:
    """Jinja swallows one newline after a block, and keeps indentation before one that is not at a line's start."""
    return ("\n" if after_block else "") + source


def read_template(setting: str | None, name: str) -> str | None:
    if setting is None or setting in NAMED:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        built_in = f", or name a built-in one: {', '.join(NAMED)}" if name.startswith("tokenizer") else ""
        raise InputError(f"{name}: cannot read {setting[:200]}. Give a UTF-8 Jinja file{built_in}.") from error
