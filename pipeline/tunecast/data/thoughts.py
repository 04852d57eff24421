"""Tells an answer from the thought before it, by the marks that the chat template puts around a thought."""

import contextlib
from dataclasses import dataclass

from tunecast.data import spans
from tunecast.data.columns import BadRow
from tunecast.data.shapes import Conversation
from tunecast.tokenizer.chat import ANSWER, HELLO, Chat

THOUGHT = "TunecastThought"


@dataclass(frozen=True)
class Thoughts:
    openings: tuple[str, ...] = ("<think>",)
    ends: tuple[str, ...] = ("</think>",)
    """What comes directly before the answer itself."""

    @classmethod
    def of(cls, chat: Chat) -> "Thoughts":
        openings, ends = list(cls.openings), list(cls.ends)
        for thought in ({"reasoning_content": THOUGHT, "thinking": THOUGHT}, {}) if chat.definition.template else ():
            row = Conversation([*HELLO, {"role": "assistant", "content": ANSWER, **thought}], [])
            with contextlib.suppress(BadRow):
                [exchange] = spans.exchanges(chat.turns, row)
                opening, _, end = exchange.answer.partition(ANSWER)[0].rpartition(THOUGHT)
                openings.append(opening.strip())
                ends.append(end.strip())
        return cls(*(tuple(filter(None, dict.fromkeys(each))) for each in (openings, ends)))

    def have_ended(self, text: str) -> bool:
        return any(end in text for end in self.ends)

    def answer(self, text: str) -> str:
        """What follows the thought, or all of a text that has none."""
        return min((text.rpartition(end)[2] for end in self.ends), key=len).strip()
