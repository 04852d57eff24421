"""Measures what NF4 alone costs a model on a few of the user's rows, before the hours of training are spent."""

from dataclasses import dataclass
from pathlib import Path

from tunecast import progress
from tunecast.checks import scores
from tunecast.data.encode import read_examples
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Stage
from tunecast.model.base import Base
from tunecast.stages.data import Data
from tunecast.stages.source import Source
from tunecast.stages.values import Sizes
from tunecast.store.content import Content, unkeyed

LARGE_KL = 0.25
MOST_ROWS = 16
WORK = 1e12
"""Parameters times tokens."""


class RoundingFacts(Facts):
    kl: float
    top1: float
    rows: int

    @property
    def large(self) -> bool:
        return self.kl > LARGE_KL


def cost_of_nf4(
    run: Run, source: Source, sizes: Sizes, rows: int, data: Data, name: str | None = None
) -> RoundingFacts | None:
    """None where nothing is rounded, or the original is not to be loaded. `rows` are the embedding's."""
    if source.form != "nf4" or source.prequantized or not run.config.verify.original_minutes:
        return None
    samples = max(1, min(MOST_ROWS, int(WORK / sizes.parameters / data.facts.example_tokens)))
    stage = Rounding(source.base(run), rows, data.part("held_out.jsonl"), samples, run.config.train.device)
    return run.obtain(stage, name).facts


def warn_of_nf4(run: Run, source: Source, sizes: Sizes, rows: int, data: Data) -> None:
    if (cost := cost_of_nf4(run, source, sizes, rows, data, "preflight")) and cost.large:
        run.tell(
            f"NF4 alone changes this model much: on {cost.rows} of your rows its KL from the original is "
            f"{cost.kl:.2f}, and {1 - cost.top1:.0%} of its top tokens differ. Training starts from that copy, "
            f"and has to make up for it first. If {progress.size(2 * sizes.parameters)} of weights fit, "
            "set train.base=16bit."
        )


@dataclass(frozen=True)
class Rounding(Stage[RoundingFacts]):
    kind = "rounding"
    worker = "model"

    base: Base
    rows: int
    held_out: Content
    samples: int
    device: str = unkeyed()

    def run(self, out: Path, log: Path) -> RoundingFacts:
        from tunecast.checks.recording import Recorder

        original = Base(self.base.weights, "16bit", trust_remote_code=self.base.trust_remote_code)
        examples = read_examples(self.held_out.path, self.samples)
        rows = Recorder(original, None, self.rows, self.device, [], 64).along(examples)
        readings = Recorder(self.base, None, self.rows, self.device, [], 64).read(rows)
        found = scores.figures([scores.score(*pair, (), str) for pair in zip(rows, readings, strict=True)])
        return RoundingFacts(kl=found.kl or 0, top1=found.top1 or 0, rows=len(rows))
