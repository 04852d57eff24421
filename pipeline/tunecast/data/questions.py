"""Rows that need no answer: every shape that training takes, and prompts alone."""

from collections.abc import Iterable
from typing import Any

from tunecast.data.columns import BadRow, Pattern, as_text, cell, plain
from tunecast.data.shapes import CHAT_COLUMNS, PAIRS, Columns, Conversation, Shapes, as_object, left_open
from tunecast.errors import InputError

UNANSWERED = "TunecastUnanswered"
"""Stands where a row has no answer, so that its prompt is built as in training."""
ASKING = (*dict.fromkeys(question for question, _ in PAIRS), "text", "query", "message")


class Questions(Shapes):
    """A file with the config's columns is read by its mapping, and any other by its own shape."""

    def __init__(self, settings: Columns) -> None:
        super().__init__(Columns(settings.system, image=settings.image))
        self._prompt = Pattern("data.prompt", settings.prompt) if settings.prompt else None
        self._response = Pattern("data.response", settings.response) if settings.response else None

    def fits(self, names: Iterable[str]) -> bool:
        known = set(map(plain, names))
        seen = not (self.image and self.image.missing(known))
        return seen and (self._mapped(known) or bool(known & {*ASKING, *CHAT_COLUMNS}))

    def misfit(self, names: Iterable[str], file: str) -> InputError:
        if self.image and self.image.missing(names := list(names)):
            return super().misfit(names, file)
        wanted = [*(self._prompt.fields if self._prompt else ()), "prompt", "question", "messages"]
        listed = ", ".join(" ".join(name.split())[:40] for name in list(names)[:30])
        return InputError(
            f"{file} has no column of prompts, such as {' or '.join(dict.fromkeys(wanted))}. "
            f'Its columns are: {listed}.\nMap one, as in data.prompt="{{COLUMN}}".'
        )

    def read(self, row: Any) -> Conversation | str:
        if not isinstance(row := {"text": row} if isinstance(row, str) else as_object(row), dict):
            raise BadRow("it is not an object with named fields")
        if all(isinstance(value, str) and plain(value) == plain(name) for name, value in row.items()):
            raise BadRow("it repeats the header" if row else "it is empty")
        given = {plain(name) for name, value in row.items() if as_text(value).strip()}
        if self._prompt and self._mapped(row):
            answered = self._response and set(map(plain, self._response.fields)) & given
            answer = self._response.fill(row) if self._response and answered else UNANSWERED
            return super().read({"prompt": self._prompt.fill(row), "completion": answer})
        if column := next((name for name in CHAT_COLUMNS if name in given), None):
            return super().read(_with(row, column, left_open(cell(row, column), column, UNANSWERED)))
        if any(given >= set(pair) for pair in PAIRS):
            return super().read(row)
        if not (column := next((name for name in ASKING if name in given), None)):
            raise BadRow("it has no prompt")
        if column in ("text", "query", "message"):
            # A line of plain text is a cell of the one column that the config's prompt uses.
            lone = self._prompt.fields[0] if self._prompt and len(set(self._prompt.fields)) == 1 else None
            asked = self._prompt.fill({lone: cell(row, column)}) if self._prompt and lone else cell(row, column)
            return super().read({"prompt": asked, "completion": UNANSWERED})
        answer = next(answer for question, answer in PAIRS if question == column)
        return super().read(_with(row, answer, UNANSWERED))

    def _refuse_preferences(self, row: dict[str, Any]) -> None:
        pass

    def _mapped(self, names: Iterable[str]) -> bool:
        return bool(self._prompt and not self._prompt.missing(names))


def _with(row: dict[str, Any], column: str, value: Any) -> dict[str, Any]:
    return {name: each for name, each in row.items() if plain(name) != column} | {column: value}
