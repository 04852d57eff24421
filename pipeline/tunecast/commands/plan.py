"""`tunecast plan`: which stages would run, and why. Nothing is run or downloaded."""

from collections.abc import Sequence

from tunecast.commands.run import execute
from tunecast.config.load import ConfigSource
from tunecast.engine.plan import Plan
from tunecast.engine.run import Request
from tunecast.results import Result

TOLD = {"ok", "error", "exit_status", "name", "model", "stages", "checks", "not_run", "warnings"}


def plan(source: ConfigSource, overrides: Sequence[str]) -> Result:
    return Result(**execute(source, overrides, Request(), Plan).model_dump(include=TOLD))
