"""Reads the trained model along a lesson's rows."""

from collections.abc import Sequence

import torch

from tunecast import progress
from tunecast.checks.record import ReferenceRow
from tunecast.checks.recording import Recorder
from tunecast.data.encode import Example
from tunecast.data.packed import Tokens
from tunecast.model import scoring


class Teacher(Recorder):
    def teach(
        self, rows: Sequence[Tokens], trial: Sequence[Example], top: int
    ) -> tuple[dict[str, torch.Tensor], list[ReferenceRow]]:
        """The likeliest tokens at each trained position of `rows`, end to end, and the readings for the trial."""

        def work() -> tuple[dict[str, torch.Tensor], list[ReferenceRow]]:
            likeliest = []
            for part in scoring.batches([len(row.ids) for row in rows], 2048):
                progress.update("reading the trained model", part.start, len(rows))
                likeliest += [each.topk(top) for each in scoring.log_probabilities(self.model, rows[part])]
            scores, ids = (torch.cat(each).cpu() for each in zip(*likeliest, strict=True))
            return {"scores": scores, "ids": ids.int()}, self._along(trial)

        return self._in_the_first_way_that_works(work)
