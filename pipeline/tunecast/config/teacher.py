"""The teacher's settings. docs/teacher.md describes them."""

import urllib.parse
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tunecast.config.sections import Amount, Count, Section, Sources, as_list, as_words

KEY = "TUNECAST_TEACHER_KEY"
MOST_ROWS = 200_000
Text = Annotated[str, Field(min_length=1)]


def _address(url: str) -> str:
    parts = urllib.parse.urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it is a server's address, such as http://127.0.0.1:11434/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError(f"a config is stored, so its address takes no password or query. Put the key in {KEY}")
    return parts.geturl().rstrip("/").removesuffix("/chat/completions")


def _labels(labels: list[str]) -> list[str]:
    found = list(dict.fromkeys(filter(None, map(str.strip, labels))))
    if len(found) == 1:
        raise ValueError("one label leaves nothing to choose. List them as in [billing, cards]")
    return found


class TeacherSettings(Section):
    model: Text
    url: Annotated[str, AfterValidator(_address)] | None = None
    instruction: Text | None = None
    labels: Annotated[list[str], BeforeValidator(as_words), Field(max_length=1000), AfterValidator(_labels)] = []
    json_schema: Path | None = None
    inputs: Sources = []
    documents: Annotated[list[Path], BeforeValidator(as_list)] = []
    rows: Annotated[int, Field(gt=0, le=MOST_ROWS)] | None = None
    max_tokens: Count = 1024
    at_once: Annotated[int, Field(gt=0, le=256)] = 8
    timeout: Amount = 300

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.inputs and self.documents:
            raise ValueError("it makes rows from teacher.inputs or from teacher.documents. Set one of them")
        if self.labels and self.json_schema:
            raise ValueError("answers are held to teacher.labels or to teacher.json_schema. Set one of them")
        if self.documents and (self.labels or self.json_schema):
            raise ValueError("answers about documents are free text, so take out teacher.labels and json_schema")
        return self

    @property
    def makes_rows(self) -> bool:
        """Otherwise it only judges, or is distilled."""
        return bool(self.inputs or self.documents or self.rows)
