"""The model card, which is the output folder's README.md. It quotes no row of the dataset."""

import json
import re
import shlex
from pathlib import Path

from tunecast.outcome import Outcome
from tunecast.report import text


def write(result: Outcome, system: str | None, with_modelfile: bool) -> str:
    on_hub = bool(result.model) and not Path(result.model or "").is_absolute()
    base = result.model if on_hub else Path(result.model or "").name
    main = result.whole_files[0]
    head, *rows = ([_escaped(cell) for cell in row] for row in text.figure_rows(result))
    commands = [f"llama-server -m {shlex.quote('./' + main.path.name)} --jinja"]
    commands += [f"ollama create {ollama_name(result.name or '')} -f Modelfile"] * with_modelfile
    lines = [
        "---",
        *([f"base_model: {json.dumps(base)}", "base_model_relation: finetune"] if on_hub else []),
        "pipeline_tag: text-generation",
        "tags: [gguf, llama.cpp, lora, tunecast]",
        "---",
        "",
        f"# {_escaped(result.name or '')}",
        "",
        (
            f"A LoRA fine-tune of {_escaped(base or '')}, exported and checked by Tunecast. "
            "The base model's licence applies."
        ),
        "",
        *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)),
        "",
        (
            f"Measured in llama.cpp on {main.rows} held-out rows. KL divergence, "
            "in nats, and the top token are against the"
        ),
        (
            f"model as trained. All {len(result.checks)} checks of vocabulary, token ids, "
            "prompts, stop tokens and probabilities passed."
        ),
        "",
        "## Use",
        "",
        _fenced("\n".join(commands)),
    ]
    if system:
        lines += ["", "The file's template uses this system prompt unless you give another:", "", _fenced(system)]
    return "\n".join(lines) + "\n"


def ollama_name(name: str) -> str:
    return re.sub(r"[^a-z0-9._-]+", "-", name.lower()).strip("-._")[:80] or "model"


def _escaped(value: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&#!]|(?<!\w)_)", r"\\\1", value)


def _fenced(value: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", value))])
    return f"{fence}\n{value}\n{fence}"
