"""The forms in which datasets hold a better answer beside a worse one. Each becomes `chosen` and `rejected`."""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from tunecast.data import messages
from tunecast.data.columns import BadRow, as_text, cell, plain

SIDES = ("chosen", "rejected")
_ANSWERS = ("response", "answer", "output", "completion", "messages", "conversation", "text")
_NAMED = (
    SIDES,
    *((f"{better} {noun}", f"{worse} {noun}") for noun in _ANSWERS for better, worse in (SIDES, ("good", "bad"))),
    *((f"{noun} chosen", f"{noun} rejected") for noun in _ANSWERS),
    *((better, "rejected") for better in ("preferred", "accepted")),
    ("preferred output", "non preferred output"),
    ("preferred", "dispreferred"),
    ("response j", "response k"),
    *((noun, f"rejected {other}") for noun in (*_ANSWERS, "conversations") for other in (noun, "response")),
    *((noun, "rejected") for noun in _ANSWERS[:4]),
)
_JUDGES = re.compile(r"winner|preferred|preference|choice|chosen|label|vote|(better|best|preferred)( \w+)?( id)?")


class Form(NamedTuple):
    first: str
    second: str
    judges: tuple[str, ...] = ()
    """The column that names the winner, or one for each answer. With none, the first is the better."""


def form_of(names: Iterable[str]) -> Form | None:
    return _form_of(tuple(map(plain, names)))


@functools.lru_cache(maxsize=64)
def _form_of(names: tuple[str, ...]) -> Form | None:
    if named := next((pair for pair in _NAMED if set(pair) <= set(names)), None):
        return Form(*named)
    for ends in ("ab", "01", "12"):
        won = tuple(name for end in ends for name in names if re.fullmatch(rf"winner (\w+ )?{end}", name))
        judges = won if len(won) == 2 else tuple(filter(_JUDGES.fullmatch, names))[:1]
        for stem in (noun + space for noun in (*_ANSWERS, "reply", "option") for space in (" ", "")):
            if judges and {stem + end for end in ends} <= set(names):
                return Form(stem + ends[0], stem + ends[1], judges)
    return None


def as_sides(row: dict[str, Any]) -> dict[str, Any]:
    """The row with its two answers under `SIDES`, whatever their form."""
    form = form_of(row)
    if not form or form == Form(*SIDES):
        return row
    better, worse = (cell(row, name) for name in (form[1::-1] if _second_wins(row, form) else form[:2]))
    rest = {name: value for name, value in row.items() if plain(name) not in (*form[:2], *form.judges)}
    if isinstance(asked := cell(rest, "input"), str) and re.match(r"""\{\s*["'](messages|tools)["']""", asked):
        asked = messages.parsed(asked, "input")
    if isinstance(asked, dict) and "messages" in asked:
        rest = {name: value for name, value in rest.items() if plain(name) != "input"} | asked
    # A whole conversation may stand beside a lone worse answer.
    if (whole := messages.chat_in(better, form.first)) and len(whole) > 1 and worse:
        ending = messages.chat_in(worse, form.second) or [messages.turn("assistant", worse)]
        worse = whole[:-1] + ending if len(ending) == 1 else ending
    return rest | {"chosen": better, "rejected": worse}


def _second_wins(row: dict[str, Any], form: Form) -> bool:
    said = [plain(as_text(cell(row, name))).removesuffix(".0") for name in form.judges]
    if len(said) == 2:
        wins = [each in ("1", "true") for each in said]
    elif said:
        wins = [bool(re.fullmatch(rf"(\w+ ?)??{name[-1]}", said[0])) and "both" not in said[0] for name in form[:2]]
    else:
        return False
    if wins[0] == wins[1]:
        raise BadRow(f"its {form.judges[0]} is {said[0][:40]!r}, which is neither {form.first} nor {form.second}")
    return wins[1]
