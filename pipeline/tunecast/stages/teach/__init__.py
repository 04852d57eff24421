"""Has a teacher make the training rows. The replies are in the store, so making the rows again asks nothing."""

import dataclasses
from pathlib import Path

from tunecast.config.schema import Config
from tunecast.data.decisions import MODEL_LABELLED
from tunecast.engine import Facts, Keep, Run, Stage, step
from tunecast.errors import InputError
from tunecast.outcome import Teaching
from tunecast.sources import tables
from tunecast.sources.tables import DataFile
from tunecast.stages import recorded
from tunecast.stages.data import write_lines
from tunecast.stages.source import NO_ADAPTER, Source
from tunecast.stages.teach.assignment import Maker, assignment_of
from tunecast.stages.teach.local import teacher_of
from tunecast.store.artifacts import Store
from tunecast.store.content import unkeyed
from tunecast.teacher.client import Teacher
from tunecast.teacher.documents import Documents
from tunecast.teacher.replies import counted
from tunecast.teacher.rows import Assignment

ROWS, PASSAGES, ASSIGNMENT = MODEL_LABELLED, "passages.jsonl", "assignment.json"


class TeachFacts(Facts):
    summary: Teaching


@step("teach", when=lambda config: config.teacher)
def teach(run: Run, source: Source) -> Source:
    """The source with its teacher, and with that one's rows after the job's own."""
    config, teacher = run.config, None
    try:
        teacher = teacher_of(config, run.store, run.works)
        stage = Teach.of(config, teacher, run.store, run.works) if config.makes_rows and not source.recorded else None
    except tables.MissingData:
        if run.request.may_train:
            raise
        stage = None
    source = dataclasses.replace(source, teacher=teacher)
    if not config.makes_rows:
        return source
    if stage and (run.request.may_train or run.has(stage)):
        made = run.obtain(stage)
        rows = DataFile(made.part(ROWS), ".jsonl", None, ROWS)
        source = dataclasses.replace(source, train=(*source.train, rows))
    elif (record := source.recorded or recorded.find(run, [])) and "teach" in record.artifacts:
        made, source = run.adopt(Teach, record.artifacts["teach"]), dataclasses.replace(source, recorded=record)
    else:
        raise InputError(NO_ADAPTER)
    run.show(teaching=made.facts.summary)
    return dataclasses.replace(source, taught=made)


class Teach(Stage[TeachFacts]):
    """It is precious, since a later release may word its requests differently, and would then pay and train again."""

    kind = "teach"
    keep = Keep.PRECIOUS

    teacher: Teacher
    maker: Maker
    assignment: Assignment
    max_tokens: int
    notes: tuple[str, ...] = unkeyed()

    @classmethod
    def of(cls, config: Config, teacher: Teacher, store: Store, fetch: bool) -> "Teach":
        maker, assignment, notes = assignment_of(config, store, fetch)
        return cls(teacher, maker, assignment, teacher.settings.max_tokens, tuple(notes))

    def run(self, out: Path, log: Path) -> TeachFacts:
        kept = self.maker.make(self.teacher, self.assignment)
        left_out = counted(kept.left_out)
        if not kept.rows:
            raise InputError(
                " ".join([f"The teacher gave no usable row: {left_out or 'no input'}.", *kept.warnings[:3]])
            )
        write_lines(out / ROWS, (row | {"model_labelled_by": self.teacher.name} for row in kept.rows))
        (out / ASSIGNMENT).write_text(self.assignment.model_dump_json(), encoding="utf-8")
        if isinstance(self.maker, Documents):
            write_lines(out / PASSAGES, ({"text": str(each)} for each in self.maker.read[0]))
        summary = Teaching(
            teacher=self.teacher.name,
            source=self.maker.source,
            rows=len(kept.rows),
            left_out=dict(kept.left_out),
        )
        said = [f"Left out of the model-labelled rows: {left_out}."] * bool(left_out)
        return TeachFacts(summary=summary, warnings=[*said, *self.notes, *kept.warnings])
