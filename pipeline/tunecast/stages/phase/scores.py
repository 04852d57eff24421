"""Reads a phase's held-out rows: in torch before and after it, and in llama.cpp from a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tunecast.checks import readings, scores
from tunecast.checks.metrics import Metric
from tunecast.checks.record import Reference, ReferenceRow
from tunecast.checks.scores import RowScore
from tunecast.data.encode import Example, read_lines
from tunecast.engine.stage import Facts, Stage
from tunecast.llamacpp.server import serve
from tunecast.llamacpp.toolchain import Runtime
from tunecast.model.base import Base
from tunecast.store.content import Content, unkeyed
from tunecast.tokenizer.chat import Chat

SHEET, REFERENCE = "sheet.json", "reference.json"
LONGEST_ANSWER = 512
"""Tokens scored in each answer."""
PREFERRED, MARGIN = "preferred", "margin"
Measures = dict[str, list[float]]


class Sheet(BaseModel):
    measures: Measures
    against: list[RowScore] = []
    """Of a file: along the model after the phase, with the model before it as the base."""

    @classmethod
    def load(cls, folder: Path) -> "Sheet":
        return cls.model_validate_json((folder / SHEET).read_bytes())


@dataclass(frozen=True)
class Paper:
    """What every model is asked."""

    method: str
    held_out: Content
    samples: int
    tokenizer: Content
    stops: tuple[int, ...]
    reward: Metric | None = None
    max_tokens: int | None = None

    def items(self) -> list[dict[str, Any]]:
        return read_lines(self.held_out.path, self.samples)

    def examples(self) -> list[Example]:
        """A pair gives two, the chosen answer first. A prompt for a reward has no answer yet."""
        return [
            Example(**{"prompt": "", **item, "answer_ids": ids[:LONGEST_ANSWER]})
            for item in self.items()
            for ids in (item.get("answer_ids", []), *filter(None, [item.get("rejected_ids")]))
        ]

    def measures(self, along: Sequence[Sequence[float]], written: Sequence[list[int]]) -> Measures:
        """From the log-probabilities along each example's answer or, for a reward, from greedy answers."""
        if self.reward:
            decode = Chat.load(self.tokenizer.path).decode
            texts = [decode(ids[: len(ids) - bool(ids and ids[-1] in self.stops)]) for ids in written]
            return {"reward": self.reward.scores(texts, self.examples())}
        means = [sum(each) / len(each) for each in along]
        if self.method == "sft":
            return {"loss": [-sum(each) * len(along) / sum(map(len, along)) for each in along]}
        if self.method == "kto":
            # Weighted so that their mean is the good answers' mean less the bad ones'.
            marks = [item["good"] for item in self.items()]
            return {
                MARGIN: [
                    (mean if good else -mean) * len(marks) / marks.count(good)
                    for mean, good in zip(means, marks, strict=True)
                ]
            }
        margins = [sum(chosen) - sum(rejected) for chosen, rejected in zip(along[::2], along[1::2], strict=True)]
        return {PREFERRED: [float(each > 0) for each in margins], MARGIN: margins}


@dataclass(frozen=True)
class ScorePhase(Stage[Facts]):
    """Makes `sheet.json` and `reference.json`. With `after`, this model is that reference's base."""

    kind = "phase-scores"
    worker = "model"

    base: Base
    adapter: Content | None
    rows: int
    paper: Paper
    after: Content | None = None
    device: str = unkeyed(default="auto")

    def run(self, out: Path, log: Path) -> Facts:
        from tunecast.stages.phase.scorer import Scorer

        paper, adapter = self.paper, self.adapter.path if self.adapter else None
        scorer = Scorer(self.base, adapter, self.rows, self.device, list(paper.stops), LONGEST_ANSWER)
        rows, written = scorer.score(
            paper.examples(), Reference.load(self.after.path).rows if self.after else [], paper.max_tokens
        )
        sheet = Sheet(measures=paper.measures([row.base.answer for row in rows], written))
        (out / SHEET).write_text(sheet.model_dump_json(), encoding="utf-8")
        (out / REFERENCE).write_text(
            Reference(probes={}, stops=list(paper.stops), rows=rows).model_dump_json(), "utf-8"
        )
        return Facts()


@dataclass(frozen=True)
class ScorePhaseFile(Stage[Facts]):
    """Makes `sheet.json`."""

    kind = "phase-file"

    file: Content
    paper: Paper
    reference: Content
    runtime: Runtime

    def run(self, out: Path, log: Path) -> Facts:
        rows, limit = Reference.load(self.reference.path).rows, self.paper.max_tokens or 0
        longest = max(len(row.example.prompt_ids) + max(limit, len(row.top_ids)) for row in rows)
        with serve(self.runtime, self.file.path, log, longest, len(rows)) as server:

            def read(row: ReferenceRow) -> readings.Raw:
                raw = readings.along(server, row.example.prompt_ids, row.example.answer_ids)
                raw.greedy = server.complete(row.example.prompt_ids, limit)["tokens"] if limit else None
                return raw

            raws = readings.side_by_side(server, read, rows, "the phase's rows")
        decode = Chat.load(self.paper.tokenizer.path).decode
        sheet = Sheet(
            measures=self.paper.measures([raw.answer for raw in raws], [raw.greedy or [] for raw in raws]),
            against=[
                scores.score(row, raw.at(row.top_ids), self.paper.stops, decode)
                for row, raw in zip(rows, raws, strict=True)
            ],
        )
        (out / SHEET).write_text(sheet.model_dump_json(), encoding="utf-8")
        return Facts()
