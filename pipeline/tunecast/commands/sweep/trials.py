"""One trial of a sweep. It leaves its outcome in a note in the store, so that it can run on any machine."""

import dataclasses
import time
from collections.abc import Sequence

from pydantic import BaseModel

from tunecast import pipeline
from tunecast.config.load import ConfigSource, load_config
from tunecast.engine.run import Pause, Request, Run
from tunecast.errors import TunecastError
from tunecast.outcome import Trial
from tunecast.stages.train.job import Paused
from tunecast.store.artifacts import Store

FIRST_LOOK = 0.25
"""The share of its steps after which a trial is held against the others."""


class Note(BaseModel):
    trial: Trial
    texts: dict[str, str]
    """Its settings, as overrides."""
    early_loss: float | None = None
    """On the validation rows, at `FIRST_LOOK`."""


def run_trial(
    request: Request, source: ConfigSource, overrides: Sequence[str], name: str, pauses: bool, seconds: float | None
) -> Trial:
    """Goes on with the trial in the note `name`: to its first look if it `pauses`, and for at most `seconds`."""
    began, store = time.time(), Store()
    note = Note(**store.read_note(name))
    pause = Pause(FIRST_LOOK if pauses else None, began + seconds if seconds is not None else Pause.deadline)
    try:
        run = Run(load_config(source, overrides), dataclasses.replace(request, pause=pause))
        run.walk(pipeline.trial)
        if run.error:
            raise run.error
        curve = run.result.eval_loss
        early = (loss for step, loss in curve if step and step >= int(FIRST_LOOK * curve[-1][0]))
        note.early_loss = next(early, None)
        note.trial = run.result.trials[0].model_copy(
            update=note.trial.model_dump(include={"number", "settings", "seconds"})
        )
    except Paused as paused:
        note.early_loss = note.early_loss if paused.loss is None else paused.loss
    except (TunecastError, OSError) as error:
        # A training that is stopped by a signal saves a checkpoint, and is no failure.
        if str(error).partition("\n")[0].endswith("The same command resumes."):
            raise
        note.trial.state, note.trial.reason = "failed", " ".join(str(error).partition("\nLog:")[0].split())
    finally:
        note.trial.seconds = round(note.trial.seconds + time.time() - began, 1)
        store.write_note(name, note.model_dump())
    return note.trial
