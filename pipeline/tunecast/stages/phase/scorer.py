"""Has a torch model read a phase's held-out rows."""

from tunecast import progress
from tunecast.checks.record import ReferenceRow
from tunecast.checks.recording import Recorder
from tunecast.data.encode import Example
from tunecast.model import scoring


class Scorer(Recorder):
    def score(
        self, examples: list[Example], after: list[ReferenceRow], limit: int | None
    ) -> tuple[list[ReferenceRow], list[list[int]]]:
        """Rows whose `base` is this model and, with a `limit`, its greedy answers."""

        def work() -> tuple[list[ReferenceRow], list[list[int]]]:
            prompts = [each.prompt_ids for each in examples]
            written = scoring.greedy(self.model, prompts, [limit] * len(prompts), self.stops) if limit else []
            if after:
                return [
                    row.model_copy(update={"base": own}) for row, own in zip(after, self._read(after), strict=True)
                ], written
            answered = [
                each.model_copy(update={"answer_ids": ids}) for each, ids in zip(examples, written, strict=False)
            ] or examples
            rows: list[ReferenceRow] = []
            for part in scoring.batches([len(each.prompt_ids) + len(each.answer_ids) for each in answered], 2048):
                progress.update("scoring", len(rows), len(answered))
                rows += self._along(answered[part])
            return rows, written

        return self._in_the_first_way_that_works(work)
