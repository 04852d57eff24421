"""From an adapter to Q4_K_M, ours beside the recipe's, and what a run with nothing to do costs."""

import json
import os
import shutil
import sys
from pathlib import Path

from benchmarks import inputs, recipe
from benchmarks.measure import measure, python
from tunecast.config.sections import LlamaCppSettings
from tunecast.llamacpp.tools import Tools
from tunecast.model.base import Base
from tunecast.stages.merge import Merge
from tunecast.store import files
from tunecast.store.content import Content

TUNECAST = [sys.executable, "-m", "tunecast_flows"]
EXPORT = ("merge", "convert", "quantize", "stamp")


def _recipe(folder, model, adapter):
    tools, out = Tools(LlamaCppSettings()), folder / "recipe"
    tools.install()
    script, env = tools.converter.folder / "convert_hf_to_gguf.py", {"PYTHONPATH": str(tools.converter.libraries)}
    runs = {
        "merge": measure(python(recipe.merge, model, adapter, out), folder),
        "convert": measure([sys.executable, script, out, "--outtype", "f16", "--outfile", out / "a.gguf"], folder, env),
        "quantize": measure(
            [tools.runtime.program("llama-quantize"), out / "a.gguf", out / "b.gguf", "Q4_K_M"], folder
        ),
    }
    disk = files.folder_size(out) / 1e9
    shutil.rmtree(out)
    print(
        "recipe  ",
        *(f"{name} {run.seconds:.1f} s {run.memory:.2f} GB;" for name, run in runs.items()),
        f"disk {disk:.2f} GB",
    )
    return sum(run.seconds for run in runs.values()), disk


def write_layout(model, out):
    from tunecast.model import loading

    Path(out).write_text(loading.layout_of(loading.skeleton(Path(model), False)).model_dump_json())


def merge_alone(model, adapter, layout, out):
    model, adapter, layout = (Content("", Path(path)) for path in (model, adapter, layout))
    Path(out).mkdir()
    tokenizer = Content("", next(Path(os.environ["TUNECAST_STORE"]).glob("artifacts/tokenizer/*/files/tokenizer")))
    Merge(adapter, Base(model, "nf4"), model, layout, 49152, tokenizer, "auto").run(Path(out), Path(os.devnull))


def _default_merge(folder, model, adapter):
    measure(python(write_layout, model, folder / "layout.json"), folder)
    run = measure(python(merge_alone, model, adapter, folder / "layout.json", folder / "merged"), folder)
    shutil.rmtree(folder / "merged")
    return run


def compare(folder):
    models = {size: (inputs.model(size, folder), folder / f"adapter-{size}") for size in inputs.SHAPES}
    for model, adapter in models.values():
        measure(python(recipe.make_adapter, model, adapter), folder)
    model, adapter = models["1.7B"]
    recipe_seconds, recipe_disk = _recipe(folder, model, adapter)

    config, overrides = inputs.rows()
    arguments = [
        config,
        *overrides,
        f"model={model}",
        f"adapter={adapter}",
        f"output={folder / 'out'}",
        "train.base=16bit",
    ]
    arguments += ["export.quants=[Q4_K_M]", "export.free_scratch=true", "verify.samples="]
    run = measure(
        [*TUNECAST, "export", *arguments, "--no-prefect", "--json"], folder, watch=[folder / "store", folder / "out"]
    )
    reply = json.loads(run.output)
    seconds = {stage["name"]: stage["seconds"] for stage in reply["stages"]}
    memory = {name.split()[0]: peak for name, peak in run.memory_by_stage.items()}
    print(
        "tunecast",
        *(f"{name} {seconds[name]:.1f} s {memory.get(name, 0):.2f} GB;" for name in EXPORT),
        f"disk {run.disk:.2f} GB",
    )
    total = sum(seconds[name] for name in EXPORT)
    print(
        f"onto the original weights: {recipe_seconds / total:.2f} times the recipe's speed, "
        f"{run.disk / recipe_disk:.2f} of its disk"
    )
    print(
        (
            f"checks on {reply['files'][0]['rows']} rows, KL {reply['files'][0]['kl']:.4f}: "
            f"verify {seconds['verify']:.1f} s,"
        ),
        end=" ",
    )
    print(f"{seconds['verify'] / total:.2f} of the export's time; reference {seconds['reference']:.1f} s", flush=True)

    small, large = (_default_merge(folder, *models[size]) for size in inputs.SHAPES)
    print(f"default NF4 merge: 135M {small.seconds:.1f} s, 1.7B {large.seconds:.1f} s and {large.memory:.2f} GB")
    print(
        f"onto the trained weights: {recipe_seconds / (total - seconds['merge'] + large.seconds):.2f} "
        "times the recipe's speed"
    )
    for command in (["--help"], ["plan", *arguments], ["export", *arguments]):
        print(f"tunecast {command[0]}: {min(measure([*TUNECAST, *command], folder).seconds for _ in range(3)):.2f} s")
