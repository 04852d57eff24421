"""Fitted files beside the plain ones and those with an importance matrix, in `llama-server` on held-out rows."""

import json

from kit import tiny

from benchmarks import inputs, tasks
from benchmarks.export import TUNECAST
from benchmarks.measure import measure

WAYS = {
    "plain": ["export.fit=false"],
    "importance matrix": ["export.fit=false", "export.imatrix=true"],
    "fitted": ["export.fit=true"],
}


def _report(folder, way, arguments, quants):
    command = [*TUNECAST, "run", *arguments, *WAYS[way], f"export.quants=[{','.join(quants)}]"]
    command += [f"output={folder / 'out'}", "--no-prefect", "--json"]
    run = measure(command, folder, watch=[folder / "out"], may_fail=True)
    if (reply := json.loads(run.output))["error"]:
        print(f"{way}: {reply['error']}")
    seconds = {(stage["name"], stage["quant"]): stage["seconds"] for stage in reply["stages"]}
    if way == "plain":
        print(f"training {seconds['train', None]:.0f} s; as trained: {reply['models']['trained']}")
    for file in reply["files"]:
        quant = file["quant"]
        told = f"{quant:7}{way:18}{file['bytes'] / 1e6:4.0f} MB, {file['rows']} rows, KL {file['kl']:.4f}"
        told += f", general KL {file['general_kl']}, {file['metrics']}"
        if way == "fitted":
            memory = run.peak(run.memory_by_stage, f"fit {quant}")
            told += f", {seconds['fit', quant]:.0f} s, {memory:.2f} GB {file['unfitted'] or ''}"
        print(told, flush=True)


def labels(folder):
    config, overrides = inputs.rows()
    arguments = [config, *overrides, "model=openai-community/gpt2", "train.max_steps=300"]
    for way in WAYS:
        _report(folder, way, arguments, ["Q2_K", "Q3_K_M", "Q4_K_M"])
    for way in WAYS:
        _report(folder, way, [*arguments, "verify.samples=1000"], ["Q2_K" if way == "fitted" else "Q4_K_M"])


def prose(folder):
    rows = tasks.prose()
    config = {"model": "ibm-granite/granite-4.0-350m", "verify": {"samples": 60, "max_kl": 100}}
    config["data"] = {"train": str(tiny.write_table(folder / "train.csv", rows[60:]))}
    config["data"] |= {"eval": str(tiny.write_table(folder / "test.csv", rows[:60]))}
    config["data"] |= {"system": "Write the docstring.", "prompt": "{text}", "response": "{label}"}
    config["train"] = {"base": "16bit", "learning_rate": 3e-4, "batch_size": 16, "max_steps": 40}
    (folder / "prose.yaml").write_text(json.dumps(config))
    for way in WAYS:
        # Without a matrix these types ruin this model, so the fit starts from the file that has one.
        start = ["export.imatrix=true"] * (way == "fitted")
        _report(folder, way, [folder / "prose.yaml", *start], ["Q2_K", "Q3_K_M"])
