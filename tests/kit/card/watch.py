"""Runs a job in this process, and prints its result with the card's memory around each stage, as JSON."""

import json
import sys

import torch  # noqa: F401 (it brings the card)
from kit.card.attach import number

import tunecast
from tunecast.engine import Run

Run.isolate, execute, used = False, Run._execute, []


def watched(self, stage, *more):
    number("peak").value = before = number("live").value
    try:
        return execute(self, stage, *more)
    finally:
        used.append({"kind": stage.kind, "peak": number("peak").value - before, "held": number("live").value})


def run(*arguments, **options):
    Run._execute = watched
    print("\n" + json.dumps(tunecast.run(*arguments, check=False, **options).model_dump(mode="json") | {"used": used}))


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2:])
