"""How many flipped labels the audit finds, and how its time grows."""

import csv
import json
import random

from kit import tiny

from benchmarks import inputs
from benchmarks.export import TUNECAST
from benchmarks.measure import measure
from tunecast.config.load import load_config
from tunecast.sources import tables
from tunecast.store.artifacts import Store

FLIPPED = 0.03


def audit(folder):
    [source] = tables.resolve(load_config(*inputs.rows()).data.train, "train", Store(), fetch=True)
    with source.file.path.open(newline="", encoding="utf-8") as file:
        rows = [(" ".join(text.split()), label) for text, label, *_ in list(csv.reader(file))[1:]]
    chance, labels = random.Random(0), sorted({label for _, label in rows})
    print(f"as published, {len(rows):,} rows: {_run(folder, rows)[0]['audit']['counts']}")
    flipped = set(chance.sample(range(len(rows)), round(FLIPPED * len(rows))))
    for at in flipped:
        rows[at] = rows[at][0], chance.choice([each for each in labels if each != rows[at][1]])
    reply, run = _run(folder, rows)
    suspects = {each["line"] - 2 for each in reply["findings"] if each["kind"] == "suspect_label"}
    print(f"{len(flipped & suspects)} of {len(flipped)} flipped among {len(suspects)} suspects, {run.seconds:.0f} s")
    for count in (25_000, 50_000, 100_000):
        # Each is a row with a few words of another, so that hardly any two are twins.
        pairs = zip(*(chance.choices(rows, k=count) for _ in range(2)), strict=True)
        _, run = _run(
            folder, [(f"{text} {' '.join(other.split()[-3:])}", label) for (text, label), (other, _) in pairs]
        )
        print(f"{count:>7,} rows: {run.seconds:.0f} s, {run.memory:.2f} GB", flush=True)


def _run(folder, rows):
    data = {"train": tiny.write_table(folder / "rows.csv", rows).name, "prompt": "{text}", "response": "{label}"}
    (folder / "job.yaml").write_text(json.dumps({"model": "not/needed", "data": data | {"holdout": 0}}))
    run = measure([*TUNECAST, "audit", folder / "job.yaml", "--json"], folder)
    return json.loads(run.output), run
