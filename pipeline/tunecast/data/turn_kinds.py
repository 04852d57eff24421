"""Keeps one trained turn of each kind, for llama-server's parsers to read back."""

import collections
import json
import re
from typing import Any

from tunecast.data.encode import ids_of
from tunecast.data.rows import Row
from tunecast.data.spans import Exchange, with_text_arguments
from tunecast.data.thoughts import form_of
from tunecast.tokenizer.chat import Chat

MOST_KINDS = 24
LONGEST = 30_000
"""In characters, with its prompt."""


class TurnKinds:
    """Turns are of one kind when they have the same special tokens, and the same sorts of values in their calls."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._kinds = chat, dict[Any, tuple[Row, Exchange]]()
        self._counts = collections.Counter[Any]()

    def add(self, row: Row) -> None:
        for turn in row.encoded.turns:
            is_plain = turn.answer.removesuffix(turn.terminator).strip() == turn.said.text
            if turn.remarks or len(turn.prompt + turn.answer) > LONGEST:
                continue
            if is_plain and not form_of(self._chat.turns).known:
                continue
            if (kind := self._kind(turn)) in self._kinds or len(self._kinds) < MOST_KINDS:
                self._kinds.setdefault(kind, (row, turn))
                self._counts[kind] += 1

    def _kind(self, turn: Exchange) -> Any:
        values = [value for call in turn.said.calls for value in call["arguments"].values()]
        sorts = frozenset(type(value).__name__ for value in values)
        escaped = frozenset(re.findall(r"\\.|[<'&]", json.dumps(values, ensure_ascii=False)))
        parts = tuple(map(bool, turn.said)), min(2, len(turn.said.calls)), turn.before[-1]["role"]
        return parts, frozenset(self._chat.turns.marker.findall(turn.answer)), sorts, escaped

    def lines(self) -> list[dict[str, Any]]:
        found = []
        for kind, (row, turn) in self._kinds.items():
            request = {"messages": with_text_arguments(turn.before), "tools": row.encoded.example["tools"]}
            prompt, answer = ids_of(self._chat, turn)
            found.append(
                {
                    "place": f"{row.file} line {row.line}",
                    "count": self._counts[kind],
                    "request": {key: value for key, value in request.items() if value},
                    "ids": answer,
                    "length": len(prompt + answer),
                    "said": turn.said,
                }
            )
        return found
