"""The config that `init` writes beside other choices, on 800 rows of labels, JSON and prose."""

import json

from kit import tiny

from benchmarks import tasks
from benchmarks.export import TUNECAST
from benchmarks.measure import measure

TRAINED, HELD_OUT = 800, 200
NF4, LORA = ["train.base=nf4"], ["train.base=16bit"]
FULL = ["train.method=full", "train.learning_rate=2e-4"]
CHOICES = {
    "labels": [NF4, LORA, FULL, [*LORA, "train.epochs=4"]],
    "objects": [NF4, LORA, FULL],
    "prose": [NF4, LORA, FULL, [*LORA, "train.learning_rate=3e-4"], [*LORA, "train.epochs=1"]],
}


def job(folder, task):
    """The arguments that name it."""
    (folder := folder / task).mkdir()
    rows = getattr(tasks, task)()
    tiny.write_table(folder / "test.csv", rows[:HELD_OUT])
    tiny.write_table(folder / "train.csv", rows[HELD_OUT : HELD_OUT + TRAINED])
    measure([*TUNECAST, "init", folder / "train.csv", "-o", folder / "job.yaml"], folder)
    checks = [f"verify.samples={HELD_OUT}", "verify.original_minutes=0", "verify.max_tokens=32"]
    return [folder / "job.yaml", f"data.eval={folder / 'test.csv'}", f"output={folder / 'out'}", *checks]


def compare(folder):
    for task, choices in CHOICES.items():
        named = [*job(folder, task), "train.epochs=2", "train.learning_rate=1e-3"]
        for choice in choices:
            command = [*TUNECAST, "run", *named, *choice, "--until", "reference", "--no-prefect", "--json"]
            reply = json.loads(measure(command, folder).output)
            seconds = next(each["seconds"] for each in reply["stages"] if each["name"] == "train")
            found = reply["models"]["trained"]
            print(task, *choice, f"{seconds:.0f} s, loss {found['loss']:.3f}", found["metrics"], flush=True)
