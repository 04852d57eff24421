"""Runs steps and their stages: keys, cache look-ups, plans and worker processes. It knows no stage by name."""

from tunecast.engine.run import NotYet, Request, Run
from tunecast.engine.stage import SPENT, Facts, Keep, Made, Stage
from tunecast.engine.steps import step

__all__ = ["SPENT", "Facts", "Keep", "Made", "NotYet", "Request", "Run", "Stage", "step"]
