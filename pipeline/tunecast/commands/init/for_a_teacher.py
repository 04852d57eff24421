"""Recognizes what has no answers yet, inputs or documents, and writes the section that has a teacher make them."""

import json
import re
import statistics
from pathlib import Path

from tunecast.commands.init import columns
from tunecast.commands.init.survey import Survey
from tunecast.data import pairs
from tunecast.data.columns import BadRow, as_text, plain
from tunecast.data.questions import UNANSWERED, Questions
from tunecast.data.shapes import CHAT_COLUMNS, Columns, Conversation
from tunecast.teacher import passages

TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LONGEST_INPUT = 500
"""In characters. A lone column named `text` that is usually longer is raw text."""
_STAMP = re.compile(r"\b(date|time|timestamp|created|updated)\b")


def holds_documents(place: Path) -> bool:
    """A single file of plain text is raw text, and a folder with tables in it is rows."""
    if not place.is_dir():
        return place.is_file() and place.suffix.lower() in set(passages.SUFFIXES) - set(passages.PLAIN)
    kinds = [file.suffix.lower() for file in place.rglob("*") if file.is_file() and not file.name.startswith(".")]
    tabular = sum(kind in (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx", ".gz") for kind in kinds)
    return sum(kind in passages.SUFFIXES for kind in kinds) > 2 * tabular


def prompt_of_inputs(survey: Survey) -> str | None:
    """For rows with no answers, the `data.prompt` that reads them, which is empty where none is needed."""
    first = survey.rows[0]
    if pairs.form_of(list(first)):
        return None
    if any(plain(name) in CHAT_COLUMNS for name in first):
        try:
            read = [Questions(Columns()).read(row) for row in survey.rows[:50]]
        except BadRow:
            return None
        is_open = all(isinstance(each, Conversation) and UNANSWERED in each.messages[-1]["content"] for each in read)
        return "" if is_open else None
    filled = {name: None for row in survey.rows for name, value in row.items() if as_text(value).strip()}
    names = [name for name in filled if not (columns.NEITHER.search(plain(name)) or _STAMP.search(plain(name)))]
    if len(names) != 1 or columns.image_column(survey.rows, names):
        return None
    is_table = survey.files[0].ending.startswith((".csv", ".tsv", ".xls"))
    is_short = statistics.median(len(as_text(row.get(names[0]))) for row in survey.rows) <= LONGEST_INPUT
    return f"{{{' '.join(names[0].split())}}}" if plain(names[0]) != "text" or (is_table and is_short) else None


def section(data: str, prompt: str | None, settings: dict[str, str]) -> tuple[str, list[str]]:
    """The config from `teacher` to the end of `data`, and its notes. With no `prompt`, it is for documents."""
    named = json.dumps(data, ensure_ascii=False)
    mapping = f"  prompt: {json.dumps(prompt, ensure_ascii=False)}\n" if prompt else ""
    text = _SECTION.format(model=TEACHER, source=(_DOCUMENTS if prompt is None else _INPUTS) % named, mapping=mapping)
    for name, value in settings.items():
        text = re.sub(rf"(?m)^  (# )?{name}: .*\n", "", text)
        text = text.replace("\ndata:\n", f"\n  {name}: {json.dumps(value, ensure_ascii=False)}\ndata:\n")
    said = (
        "These are documents, so a teacher will write questions and answers from them. To learn their wording "
        "instead, name the text files in data.train."
        if prompt is None
        else "The rows have no answers, so a teacher will write them. Say what you want in teacher.instruction, and "
        "list teacher.labels if there are any. To learn the wording instead, name the file in data.train and data.text."
    )
    who = f"The teacher is {TEACHER}, on this machine. A larger one, here or on a server, does better."
    return text, [said] * (not settings) + [who] * (settings.get("model", TEACHER) == TEACHER)


_SECTION = """\
teacher:
  model: {model}   # a hub id, a folder or a GGUF; with url, that server's name for it
  # url: http://127.0.0.1:11434/v1   # any OpenAI-compatible server; its key goes in TUNECAST_TEACHER_KEY
{source}\
data:
{mapping}\
  holdout: 0.1
  # eval: test.csv       # rows with true answers; without them, scores measure only agreement with the teacher
"""
_INPUTS = """\
  inputs: %s
  # instruction: Name the team for this ticket.
  # labels: [billing, cards]
  # rows: 200            # the most to answer; start small, since no answer is asked for twice
"""
_DOCUMENTS = """\
  documents: %s
  # rows: 200            # the most to write; by default, three for each passage
"""
