"""A training step, ours beside the recipe's best, on the same token ids and labels."""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import tunecast
from benchmarks import clock, inputs, recipe
from benchmarks.measure import measure, python
from tunecast import processes
from tunecast.config.sections import Machine, Recipe
from tunecast.data import packed
from tunecast.engine.worker import environment
from tunecast.model.base import Base, Model
from tunecast.store.content import Content
from tunecast.training.job import Job

STEPS = int(os.environ.get("BENCH_STEPS", 4))
MODEL = os.environ.get("BENCH_MODEL")
"""A model's folder, to use in place of SmolLM2-135M."""


def ours(model, rows_file, batch, steps, timer="clock"):
    from tunecast.training.loop import train

    folder = Path(tempfile.mkdtemp(dir=Path(rows_file).parent))
    with packed.writer(folder / "samples") as append:
        for row in json.loads(Path(rows_file).read_text()):
            append(row["input_ids"], [label >= 0 for label in row["labels"]])
    settings, base = Recipe(batch_size=int(batch), max_steps=int(steps)), Base(Content("", Path(model)), "nf4")
    rows = json.loads((Path(model) / "config.json").read_text())["vocab_size"]
    # A time taken on the stand-in card says nothing, so it must not choose the path.
    machine = Machine(fast=True if timer == "counts" else "auto")
    job = Job(
        "bench", Model(base, rows), folder / "samples", [], {}, [], Path(model), settings, machine, folder / "saved"
    )
    train(job, folder / "out", (getattr(clock, timer)(),))


def _samples(folder, count, model=None):
    model, (config, overrides) = model or MODEL or inputs.model("135M", folder), inputs.rows()
    shown = tunecast.preview(config, [*overrides, f"model={model}"], rows=None).samples
    return model, random.Random(0).choices(shown, k=count)


def _seconds(run):
    return json.loads(run.output.split("CLOCK")[1].splitlines()[0])


def _compare(folder, model, rows, batch, variants):
    (file := folder / "rows.json").write_text(json.dumps(rows))
    print(
        f"{batch} row(s) and {sum(len(row['input_ids']) for row in rows) / STEPS:.0f} "
        f"tokens a step, {STEPS} steps timed"
    )
    commands = {f"recipe, {name}": python(recipe.train, model, file, batch, STEPS + 1, name) for name in variants}
    found = {}
    for name, command in (commands | {"tunecast": python(ours, model, file, batch, STEPS + 1)}).items():
        run = measure(command, folder, {} if name in commands else environment())
        seconds, gpu = _seconds(run)
        found[name] = seconds, gpu or run.memory
        print(f"{name:28} {seconds:7.2f} s a step {found[name][1]:6.2f} GB", flush=True)
    best, own = min(found[name] for name in commands), found["tunecast"]
    print(f"{best[0] / own[0]:.2f} times the recipe's best speed, with {own[1] / best[1]:.2f} of its memory")
    if os.environ.get("BENCH_LIMITS"):
        _limits(folder, python(ours, model, file, batch, STEPS + 1))


def _limits(folder, command):
    alone = _seconds(measure([*command, "products"], folder, environment()))[0]
    print(f"its matrix products alone    {alone:7.2f} s a step")
    with processes.child([sys.executable, "-c", "while True: pass"], None):
        print(f"beside a busy program        {_seconds(measure(command, folder, environment()))[0]:7.2f} s a step")


def short_rows(folder, model=None, variants=recipe.VARIANTS):
    model, samples = _samples(folder, 16 * STEPS, model)
    _compare(folder, model, [{"input_ids": each.ids, "labels": each.labels} for each in samples], 16, variants)


def granite(folder):
    short_rows(folder, inputs.from_hub("ibm-granite/granite-4.0-350m"))


def gpt2(folder):
    short_rows(folder, inputs.from_hub("openai-community/gpt2"))


def hybrid(folder):
    """Without padding the recipe would carry one row's recurrent state into the next, and train another model."""
    short_rows(folder, inputs.hybrid(folder), ["grouped by length"])


def long_rows(folder):
    """Conversations of 1,000 tokens, made by joining short rows. One row a step, so the recipe pads nothing."""
    model, samples = _samples(folder, 100 * STEPS)
    ids, labels = (
        [token for each in samples for token in each.ids],
        [label for each in samples for label in each.labels],
    )
    rows = [{"input_ids": ids[at : at + 1000], "labels": labels[at : at + 1000]} for at in range(0, 1000 * STEPS, 1000)]
    _compare(folder, model, rows, 1, ["grouped by length"])
