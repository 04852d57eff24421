"""Lets the tuned model see, if its rows hold images."""

import dataclasses

from tunecast.engine.run import Run
from tunecast.engine.step import step
from tunecast.stages.data import Data, sight_of
from tunecast.stages.values import Tuned


@step()
def with_sight(run: Run, tuned: Tuned, data: Data | None) -> Tuned:
    sight = sight_of(run, tuned.source, tuned.tokenizer.path, data) if tuned.source.sees else None
    return dataclasses.replace(tuned, base=dataclasses.replace(tuned.base, sight=sight)) if sight else tuned
