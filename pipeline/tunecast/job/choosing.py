"""`export.quants: [auto]`: finds the smallest file within the budget, or the best one under a size."""

import dataclasses
from collections.abc import Callable

from tunecast import progress
from tunecast.checks import scores
from tunecast.config.quants import QUANTS
from tunecast.errors import CheckError, InputError
from tunecast.job.exporting import Exporting
from tunecast.results import Candidate
from tunecast.stages.convert import MODEL
from tunecast.stages.verify import Measured, Verify
from tunecast.store.artifacts import Artifact

LADDER = ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
HEADER_ROOM = 20_000
"""Bytes that the final header may add to a file."""


class NotMeasured(Exception):
    """While planning, the choice rests on a measurement that has not been made."""


def first_that(holds: Callable[[str], bool]) -> int:
    """The first rung for which `holds`, by bisection, or the ladder's length."""
    low, high = 0, len(LADDER)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(LADDER[middle]) else (middle + 1, high)
    return low


class Choosing:
    def __init__(self, job: Exporting, converted: Artifact) -> None:
        self.job, self.converted, self.settings = job, converted, job.config.export
        self.tried: dict[tuple[str, bool], Candidate] = {}
        if job.trained.reference.facts.get("rows", 4) < 4:
            raise InputError("export.quants auto needs at least 4 held-out rows: half to choose, half to report on.")

    def choose(self) -> tuple[str, bool]:
        """The type, and whether it is made with the importance matrix."""
        self.job.run.reach("choose")
        try:
            chosen = self._under_size(self.settings.max_size) if self.settings.max_size else self._within_budget()
        finally:
            self.job.run.result.candidates = sorted(self.tried.values(), key=lambda each: each.bytes)
        return chosen.quant, chosen.imatrix

    def _within_budget(self) -> Candidate:
        def meets(candidate: Candidate) -> bool:
            # By the interval's upper end, so that the budget is likely to hold on other rows too.
            return bool(candidate.kl_interval and candidate.kl_interval[1] <= self.settings.budget)

        first_that(lambda quant: any(map(meets, self._both(quant))))
        if passing := list(filter(meets, self.tried.values())):
            smallest = min(passing, key=lambda each: each.bytes).quant
            return min((each for each in passing if each.quant == smallest), key=lambda each: each.kl or 0)
        self.job.run.result.warn(f"No quantized type keeps KL within {self.settings.budget:g}, so auto gives 16 bits.")
        return Candidate(quant=self.converted.facts["type"], imatrix=False, bytes=0)

    def _under_size(self, limit: int) -> Candidate:
        def too_large(quant: str) -> bool:
            return self._quantized(quant, False).manifest.bytes + HEADER_ROOM > limit

        fitting = LADDER[: first_that(too_large)]
        if not fitting:
            smallest = progress.size(self._quantized(LADDER[0], False).manifest.bytes)
            raise CheckError(f"Even {LADDER[0]} takes {smallest}, and export.max_size is {progress.size(limit)}.")
        tried = [each for quant in fitting[-2:] for each in self._both(quant) if each.bytes + HEADER_ROOM <= limit]
        return min(tried, key=lambda each: each.kl or 0)

    def _quantized(self, quant: str, imatrix: bool) -> Artifact:
        if not (made := self.job.quantize(self.converted, quant, imatrix, "choose")).made:
            raise NotMeasured
        return made

    def _both(self, quant: str) -> list[Candidate]:
        """An importance matrix does not always help, so a type is measured with and without."""
        ways = (False, True) if self.job.trained.data and QUANTS[quant].bits < 8 else (False,)
        return [self._measure(quant, imatrix) for imatrix in ways]

    def _measure(self, quant: str, imatrix: bool) -> Candidate:
        job, file = self.job, self._quantized(quant, imatrix)
        standard = dataclasses.replace(job.standard(job.moved), first=job.samples)
        verified = job.run.step(Verify(file.part(MODEL), quant, standard, job.tools.for_checks()), "choose")
        if not verified.made:
            raise NotMeasured
        measured = Measured.load(verified.path)
        if not measured.merged:
            raise CheckError(f"The {quant} candidate cannot be measured.\n{measured.findings.failure_text()}")
        figures = scores.figures(measured.merged).model_dump(exclude={"exact_match", "exact_match_interval"})
        self.tried[quant, imatrix] = Candidate(quant=quant, imatrix=imatrix, bytes=file.manifest.bytes, **figures)
        return self.tried[quant, imatrix]
