"""Guesses what a source's columns are for, and says where it is unsure."""

import collections
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunecast.data import pairs
from tunecast.data.columns import as_text, cell, plain
from tunecast.data.fields import BAD, GOOD, MARKS, SURELY_BAD
from tunecast.data.preferences import PreferenceColumns, Preferences
from tunecast.data.shapes import CHAT_COLUMNS, PAIRS, Columns, Shapes
from tunecast.errors import InputError

# Words in a column's name, the most telling first.
ASKS = (
    "question", "prompt", "instruction", "query", "message", "request", "text", "input", "sentence", "review", "body",
    "source",
)  # fmt: skip
ANSWERS = (
    "answer", "response", "completion", "output", "reply", "chosen", "summary", "target", "label", "category", "intent",
    "class", "caption",
)  # fmt: skip
NEITHER = re.compile(r"\bid$|^system( prompt| message)?$|^rejected\b|^unnamed: \d+$")
MOST = 0.8
_IMAGE = re.compile(r"(?i)^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)\s*$")


@dataclass
class Guess:
    method: str = "sft"
    mapping: dict[str, str] = field(default_factory=dict)
    """Settings of `data`, or of the phase."""
    notes: list[str] = field(default_factory=list)

    @property
    def columns(self) -> Columns:
        return Columns(**{name: text for name, text in self.mapping.items() if name != "label"})


def is_header(names: Sequence[str]) -> bool:
    asked, answered = _named(names, ASKS), _named(names, ANSWERS)
    return Shapes(Columns()).fits(names) or bool(pairs.form_of(names) or (asked and answered and asked != answered))


def guess(rows: list[dict[str, Any]]) -> Guess:
    names = list(collections.Counter(tuple(row) for row in rows).most_common(1)[0][0])
    if form := pairs.form_of(names):
        return _pairs(rows, names, form)
    if marked := _marked(rows, names):
        return marked
    if Shapes(Columns()).fits(names) and image_column(rows, names) in (None, "image", "images"):
        return Guess()
    usable = [name for name in names if name.strip() and not NEITHER.search(plain(name))]
    if image := image_column(rows, names):
        return _images(rows, [name for name in usable if name != image], image)
    if len(usable) < 2:
        raise InputError(f"A prompt and an answer need two columns, and the file has: {', '.join(names)}.")
    asked, answered = _prompt_and_answer(rows, usable)
    note = f"The model will read {_field(asked)} and learn to write {_field(answered)}."
    others = [_field(name) for name in usable if name not in (asked, answered)]
    note += f" It will not see {', '.join(others[:8])}." if others else ""
    return Guess(
        mapping={"prompt": _field(asked), "response": _field(answered)}, notes=[f"{note} Change that if it is wrong."]
    )


def chosen(rows: list[dict[str, Any]], prompt: str, response: str) -> Guess:
    image = image_column(rows, list(rows[0]))
    return Guess(mapping=({"image": _field(image)} if image else {}) | {"prompt": prompt, "response": response})


def _pairs(rows: list[dict[str, Any]], names: list[str], form: pairs.Form) -> Guess:
    which = f"{form.judges[0]} says which of {form.first} and {form.second} is" if form.judges else f"{form.first} is"
    found = Guess("dpo", notes=[f"The rows are pairs, and {which} the better. So they are trained on in a dpo phase."])
    known = {*CHAT_COLUMNS, *(question for question, _ in PAIRS), "query"}
    others = [
        name for name in names if plain(name) not in (*form[:2], *form.judges) and not NEITHER.search(plain(name))
    ]
    if not known & set(map(plain, names)) and (
        asked := _named(others, ASKS) or next(iter(_longest_first(rows, others)), None)
    ):
        try:
            Preferences(Columns(), PreferenceColumns(), marked=False).read(rows[0])
        except InputError:
            found.mapping["prompt"] = _field(asked)
            found.notes.append(f"The model will read {_field(asked)}. Change that if it is wrong.")
    return found


def _marked(rows: list[dict[str, Any]], names: list[str]) -> Guess | None:
    """A prompt and an answer, beside a column that mostly says good or bad."""
    for name in sorted(names, key=lambda name: plain(name) not in MARKS):
        marks = [mark for row in rows if (mark := as_text(row.get(name)).strip().lower())]
        known = [mark for mark in marks if mark in GOOD | BAD]
        judges = plain(name) in MARKS or re.search("rating|feedback|thumb|vote|correct|good|approved", plain(name))
        is_sure = plain(name) in MARKS and SURELY_BAD & set(known) and 2 * len(known) > len(marks)
        if not (is_sure or (judges and len(known) >= MOST * len(marks) and GOOD & set(known) and BAD & set(known))):
            continue
        rest = [each for each in names if each != name]
        found = Guess("kto", {} if plain(name) in MARKS else {"label": _field(name)})
        if not Shapes(Columns()).fits(rest) or {plain(each) for each in rest} & {"text"}:
            asked, answered = _named(rest, ASKS), _named(rest, ANSWERS[:5])
            if not (asked and answered and asked != answered):
                return None
            found.mapping |= {"prompt": _field(asked), "response": _field(answered)}
        found.notes.append(f"{_field(name)} marks each answer good or bad, so the rows are trained on in a kto phase.")
        if odd := len(marks) - len(known):
            other = next(mark for mark in marks if mark not in GOOD | BAD)
            found.notes.append(f"{odd:,} row(s) have another mark, such as {other[:40]!r}, and are left out.")
        if not SURELY_BAD & set(known):
            found.notes.append(
                f"If {_field(name)} is what the model should write, or no judgement of the answers, name the file in "
                "data.train, and map its columns with data.prompt and data.response."
            )
        return found
    return None


def image_column(rows: list[dict[str, Any]], names: list[str]) -> str | None:
    def is_image(value: Any) -> bool:
        held = isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)
        return held or (isinstance(value, str) and bool(_IMAGE.search(value[:20] + value[-20:])))

    return next((name for name in names if sum(is_image(row.get(name)) for row in rows) >= MOST * len(rows)), None)


def _images(rows: list[dict[str, Any]], names: list[str], image: str) -> Guess:
    if not names:
        raise InputError(f"{_field(image)} holds images, and no other column holds what to say of them.")
    if len(names) > 1 and _named(names, ASKS[:4]):
        asked, answered = _prompt_and_answer(rows, names)
        prompt = _field(asked)
    else:
        answered = _named(names, (*ANSWERS, "text")) or names[-1]
        is_prose = sum(len(as_text(cell(row, answered)).split()) for row in rows) > 4 * len(rows)
        prompt = "Describe this image." if is_prose else "What is in this image?"
    note = (
        f"The model will see the image in {_field(image)}, be asked {prompt!r}, and learn to write {_field(answered)}. "
        "If the file's name is itself the prompt, move it to data.prompt."
    )
    return Guess(mapping={"image": _field(image), "prompt": prompt, "response": _field(answered)}, notes=[note])


def _prompt_and_answer(rows: list[dict[str, Any]], names: list[str]) -> tuple[str, str]:
    """By name where a name tells, and otherwise the longest text as the prompt and the last column as the answer."""
    answered = _named(names, ANSWERS)
    others = _longest_first(rows, [name for name in names if name != answered])
    asked = _named(others, ASKS) or (others[0] if answered or len(names) > 2 else names[0])
    return asked, answered or [name for name in names if name != asked][-1]


def _longest_first(rows: list[dict[str, Any]], names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: -sum(len(as_text(row.get(name))) for row in rows))


def _named(names: Iterable[str], words: Sequence[str]) -> str | None:
    short = [(name, parts) for name in names if len(parts := re.findall(r"\w+", plain(name))) <= 3]
    return next((name for word in words for name, parts in short if word in parts), None)


def _field(name: str) -> str:
    return f"{{{' '.join(name.split())}}}"
