"""Fits a quantized file to the model as trained, and keeps the fit only if it wins in llama.cpp.

The result is a stock GGUF of the same size. docs/fitting.md has the method.
"""

import dataclasses
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

from tunecast.checks import scores
from tunecast.checks.scores import RowScore
from tunecast.config.quants import QUANTS
from tunecast.config.schema import Config
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Keep, Made, Stage
from tunecast.engine.step import step
from tunecast.errors import CheckError
from tunecast.stages.data import Data
from tunecast.stages.fit import patch
from tunecast.stages.fit.lesson import SCORED_TOKENS, TRIAL, Syllabus, Teach
from tunecast.stages.fit.worth import why_not
from tunecast.stages.merge import original_base
from tunecast.stages.reference import Recorded
from tunecast.stages.values import MODEL, File, Tuned
from tunecast.stages.verify import Measured, Standard, Verify
from tunecast.store import files
from tunecast.store.content import Content, unkeyed

PATCH = "patch.gz"
NOTHING_TO_GAIN = 0.002
"""A file this near to the model already counts as the same."""


class FitFacts(Facts):
    problem: str | None = None


def may_fit(config: Config) -> bool:
    return config.export.fit is not False


@step("fit", per_file=True, when=may_fit)
def fit(run: Run, file: File, tuned: Tuned, data: Data | None, reference: Recorded) -> File:
    found = fitted(run, file, tuned, data)
    if found is file or found.unfitted:
        return found
    before = scores.figures(_measure(run, file, Standard.of(run, file, tuned, reference)).trained)
    return dataclasses.replace(found, kl_before_fit=before.kl)


def fitted(run: Run, file: File, tuned: Tuned, data: Data | None) -> File:
    def left(reason: str) -> File:
        if run.config.export.fit is True:
            run.result.warn(f"{file.quant} was not fitted: {reason}.")
        return dataclasses.replace(file, unfitted=reason)

    if not may_fit(run.config) or QUANTS[file.chain[-1].quant or ""].bits >= 8:
        return file
    if reason := why_not(run, file.quant, tuned, data):
        return left(reason)
    assert data
    base, device = original_base(run, tuned) if file.moved else tuned.base, run.config.train.device
    stops = tuple(data.facts.stops)
    lesson = run.obtain(
        Teach(base, tuned.adapter, tuned.embedding_rows, tuned.tokenizer, data.part("train"), stops, device)
    )
    trial = Standard(
        lesson.part(TRIAL), None, tuned.tokenizer, len(Syllabus.of(data.path / "train").trial), SCORED_TOKENS
    )
    before = _measure(run, file, trial, repeatable=True).trained
    if run.config.export.fit == "auto" and (scores.figures(before).kl or 0) <= NOTHING_TO_GAIN:
        return left("there is next to nothing to gain")
    folder, half = (link.made for link in file.chain[:2])
    stage = Fit(
        file.content,
        file.quant,
        half.part(MODEL),
        folder.part(),
        lesson.part(),
        run.config.trust_remote_code,
        device,
        run.store.scratch,
    )
    made: Made[FitFacts] = run.obtain(stage)
    if made.facts.problem:
        return left(made.facts.problem)
    found = file.then("fit", run.obtain(Apply(file.content, made.part(PATCH))), file.quant)
    after = _measure(run, found, trial, repeatable=True).trained
    if not wins(before, after):
        old, new = (scores.figures(each).kl for each in (before, after))
        return left(
            f"a fit did not clearly help: KL was {old:.4f} without it and {new:.4f} with it, on {len(after)} spare rows"
        )
    return found


def wins(before: list[RowScore], after: list[RowScore]) -> bool:
    """By more than a standard error, row by row."""
    gains = [old.kl - new.kl for old, new in zip(before, after, strict=True)]
    return statistics.mean(gains) > statistics.stdev(gains) / len(gains) ** 0.5


def _measure(run: Run, file: File, standard: Standard, repeatable: bool = False) -> Measured:
    stage = Verify(file.content, file.quant, standard, run.tools.for_checks(), repeatable=repeatable)
    measured = Measured.load(run.obtain(stage).path)
    if not measured.trained:
        raise CheckError(f"{file.quant} cannot be measured for its fit.\n{measured.findings.failure_text()}")
    return measured


@dataclass(frozen=True)
class Fit(Stage[FitFacts]):
    """Makes the patch. No library version is in its key, so an upgrade does not cost the fit."""

    kind = "fit"
    worker = "model"

    plain: Content
    quant: str
    half: Content
    merged: Content
    lesson: Content
    trust_remote_code: bool = unkeyed()
    device: str = unkeyed()
    drafts: Path = unkeyed()

    def run(self, out: Path, log: Path) -> FitFacts:
        import torch

        from tunecast.model import hardware
        from tunecast.stages.fit.fitting import Fitting
        from tunecast.stages.fit.student import Draft, Student, Unfittable

        hardware.reuse_freed_memory()
        if not (work := self.drafts / self.id).exists():
            with files.building(work) as fresh:
                shutil.copyfile(self.plain.path, fresh / MODEL)
        device, facts = hardware.choose_device("cpu" if self.device == "cpu" else "auto"), FitFacts()
        try:
            student = Student(self.merged.path, self.half.path, self.trust_remote_code, device)
            Fitting(student, Draft(work / MODEL), self.lesson.path, work, f"fitting {self.quant}").run()
            patch.write(self.plain.path, work / MODEL, out / PATCH)
        except (Unfittable, torch.linalg.LinAlgError) as error:
            facts.problem = str(error).rstrip(".")
        files.remove(work)
        return facts


@dataclass(frozen=True)
class Apply(Stage[Facts]):
    kind = "fitted"
    keep = Keep.SCRATCH
    light = True

    plain: Content
    patch: Content

    def run(self, out: Path, log: Path) -> Facts:
        patch.apply(self.plain.path, self.patch.path, out / MODEL)
        return Facts()
