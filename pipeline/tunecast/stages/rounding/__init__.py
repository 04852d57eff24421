"""Measures what NF4 alone costs a model on a few of the user's rows, before the hours of training are spent."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from tunecast import progress
from tunecast.checks import scores
from tunecast.data.encode import read_examples
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Stage
from tunecast.model.base import Base
from tunecast.stages.data import Data, sight_of
from tunecast.stages.source import Source
from tunecast.stages.values import Sizes
from tunecast.store.content import Content, unkeyed

LARGE_KL, LARGE_SHARE = 0.25, 0.1
MOST_ROWS = 16
WORK = 1e12
"""Parameters times tokens."""


class RoundingFacts(Facts):
    kl: float
    top1: float
    rows: int
    lost: int
    """Rows whose answer the original has exactly, and its NF4 copy has not. One wrong token hardly moves a mean KL."""

    @property
    def large(self) -> bool:
        return self.kl > LARGE_KL or self.lost >= LARGE_SHARE * self.rows


def cost_of_nf4(
    run: Run, source: Source, sizes: Sizes, rows: int, data: Data, tokenizer: Path, name: str | None = None
) -> RoundingFacts | None:
    """None where nothing is rounded, or the original is not to be loaded. `rows` are the embedding's."""
    if source.form != "nf4" or source.prequantized or not run.config.verify.original_minutes:
        return None
    samples = max(1, min(MOST_ROWS, int(WORK / sizes.parameters / data.facts.example_tokens)))
    base = dataclasses.replace(source.base(run), sight=sight_of(run, source, tokenizer, data))
    stage = Rounding(base, rows, data.part("held_out.jsonl"), samples, run.config.train.device)
    return run.obtain(stage, name).facts


def warn_of_nf4(run: Run, source: Source, sizes: Sizes, rows: int, data: Data, tokenizer: Path) -> None:
    if (cost := cost_of_nf4(run, source, sizes, rows, data, tokenizer, "preflight")) and cost.large:
        lost = f" It gets {cost.lost} of them wrong that the original gets right." * bool(cost.lost)
        run.tell(
            f"NF4 alone changes this model much: on {cost.rows} of your rows its KL from the original is "
            f"{cost.kl:.2f}, and {1 - cost.top1:.0%} of its top tokens differ.{lost} Training starts from that copy, "
            f"and has to make up for it first. If {progress.size(2 * sizes.parameters)} of weights fit, "
            "set train.base=16bit."
        )


@dataclass(frozen=True)
class Rounding(Stage[RoundingFacts]):
    kind = "rounding"
    revision = 2
    worker = "model"

    base: Base
    rows: int
    held_out: Content
    samples: int
    device: str = unkeyed()

    def run(self, out: Path, log: Path) -> RoundingFacts:
        from tunecast.checks.recording import Recorder

        original = dataclasses.replace(self.base, form="16bit", double_quant=False)
        examples = read_examples(self.held_out.path, self.samples)
        rows = Recorder(original, None, self.rows, self.device, [], 64).along(examples)
        readings = Recorder(self.base, None, self.rows, self.device, [], 64).read(rows)
        found = scores.figures([scores.score(*pair, (), str) for pair in zip(rows, readings, strict=True)])
        lost = sum(
            row.trained.top == row.example.answer_ids[: len(rounded.top)] != rounded.top
            for row, rounded in zip(rows, readings, strict=True)
        )
        return RoundingFacts(kl=found.kl or 0, top1=found.top1 or 0, rows=len(rows), lost=lost)
