"""Whether a file can be fitted, and is worth the work. Work is counted, not timed, so that a run repeats."""

import re

from tunecast.data.packed import Packed
from tunecast.engine.run import Run
from tunecast.stages.data import Data
from tunecast.stages.fit.lesson import FEWEST_ROWS, MOMENT_TOKENS, Syllabus
from tunecast.stages.values import Tuned

COVERED = re.compile(r"Q\d_K.*|Q[45]_[01]|IQ4_.*")
TRAINING, TEACHING, MEASURING, DISTILLING, TRYING = 4, 2, 4, 6, 4
"""Operations for each parameter and token. Training takes no gradient of the weights, and a trial has two files."""


def why_not(run: Run, quant: str, tuned: Tuned, data: Data | None) -> str | None:
    if not COVERED.fullmatch(quant):
        return "only the K-quants, Q4_0 to Q5_1 and the IQ4 types can be"
    if not (data and (run.config.data.train or (run.config.phases and not run.config.data.eval))):
        return "there are no training rows here"
    if not (data.path / "train" / "ids.bin").stat().st_size:
        return "its rows have no answers"
    if data.facts.images:
        return "its rows hold images"
    if not data.facts.held_out:
        return "no rows are held out, so a fit would flatter the figures"
    if not (syllabus := Syllabus.of(data.path / "train")).steps:
        return f"it takes at least {FEWEST_ROWS} different training rows"
    if run.config.export.fit is True:
        return None
    samples, trial = Packed(data.path / "train"), sum(len(row.ids) for row in syllabus.trial)
    work = (TEACHING + DISTILLING) * syllabus.tokens + MEASURING * min(MOMENT_TOKENS, syllabus.tokens)
    work += (TEACHING + TRYING) * trial
    curves = [run.result.loss] * bool(run.config.data.train) + [each.curve for each in run.result.phases]
    steps = sum(curve[-1][0] for curve in curves if curve)
    training = (
        TRAINING * steps * min(run.config.train.recipe().batch_size, len(samples)) * samples.tokens / len(samples)
    )
    if work <= training:
        return None
    cost = (
        f"{work / training:.1f} times the training's work"
        if training
        else f"the work of training on {work // TRAINING:,} tokens"
    )
    return f"export.fit=true would take {cost}"
