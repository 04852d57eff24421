"""A step is one line of the pipeline: it builds its stages from the values of earlier steps, and returns its own.

A step that is not taken gives `Pending`, whether the run is a plan, has failed, or is past `until`. So the pipeline is
always walked to its end, and no step needs to know why it is not taken.
"""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from tunecast.config.schema import Config
from tunecast.engine.run import NotYet, Pending, Run
from tunecast.errors import TunecastError
from tunecast.outcome import StageResult

P = ParamSpec("P")
R = TypeVar("R")
Step = Callable[Concatenate[Run, P], R]


def step(
    name: str = "",
    *,
    when: Callable[[Config], object] = lambda config: True,
    per_file: bool = False,
    trails: bool = False,
) -> Callable[[Step[P, R]], Step[P, R]]:
    """`name` is what reports, Prefect, `until` and `redo` call it. A step with no name is not reported.

    A step `per_file` takes the file first, and is reported with that file's type. One that takes a phase first
    is reported with its number. Where `when` says that a step does
    not apply, it gives that file back, and any other step gives None. One that `trails` is taken whenever the step
    before it is, whatever `until` says.
    """

    def decorate(function: Step[P, R]) -> Step[P, R]:
        @functools.wraps(function)
        def take(run: Run, /, *values: Any, **named: Any) -> Any:
            quant, phase = (getattr(values[0], key, None) if values else None for key in ("quant", "number"))
            entry = StageResult(
                name=name, quant=quant if per_file else None, phase=phase, status="pending", reason="not reached"
            )
            run.enter(entry, trails)
            if not when(run.config):
                return values[0] if per_file else None
            try:
                if not (run.error or run.finished):
                    return function(run, *values, **named)
            except NotYet as waiting:
                run.note(entry.model_copy(update={"reason": f"follows {waiting}"}))
                return Pending(name or str(waiting), quant)
            except (TunecastError, OSError) as error:
                run.error = error
            if not (run.finished or any(known.label == entry.label for known in run.result.stages)):
                run.note(entry)
            return Pending(name, quant)

        return take

    return decorate
