"""Finds the published file that a new one replaces, and scores it on today's rows."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tunecast.engine import Run
from tunecast.errors import CheckError, InputError
from tunecast.evaluation.eval_set import EvalSet
from tunecast.evaluation.metrics import Metric
from tunecast.evaluation.score import Scores
from tunecast.llamacpp.server import Gguf
from tunecast.stages.evaluate import evaluate_file, has_answers, scored
from tunecast.stages.values import File
from tunecast.store import output, published, records
from tunecast.store.content import Content


@dataclass(frozen=True)
class Released:
    file: Content
    label: str
    ours: bool = False
    """Whether this project published it, and not another of the same name."""


def find(run: Run, new_file: File) -> Released | None:
    """The last published file of the same type, or else the first of its release. A file never replaces itself.

    This project's releases come first, since another may use the same name.
    """
    store, config = run.store, run.config
    ours, history = published.project(config, store), records.numbered(records.releases(store, config.name))
    for number, release in reversed(sorted(history, key=lambda each: each[1].project == ours)):  # noqa: C413 (ties too)
        if new_file.made.manifest.id in release.artifacts:
            continue
        label = f"release {number}" + ("" if release.project == ours else f" in {release.output}")
        bundle = store.find(release.bundle)
        made = bundle.manifest.facts["files"] if bundle else {}
        listed = bundle.manifest.facts["listed"].items() if bundle else ()
        wanted = made.get(new_file.quant) or next(iter(made.values()), None)
        name, entry = next((each for each in listed if each[1]["artifact"] == wanted), ("", {"digest": ""}))
        stored = store.find(wanted) if wanted else None
        if stored and not store.damage(stored):
            return Released(stored.part(entry["file"]), label, release.project == ours)
        # On a drive the only copy is the published one. Once that is replaced, its stored answers serve.
        here = (
            name
            and output.is_as_written(config.output, name)
            and output.written(config.output)[name] == [entry["digest"]]
        )
        return Released(
            Content(entry["digest"], config.output / (name if here else "no file")), label, release.project == ours
        )
    return None


class Gone(InputError):
    """A released file that is needed, and is neither in the store nor in the output folder."""


def scores_of(run: Run, released: Released, eval_set: EvalSet, metrics: Sequence[Metric]) -> Scores:
    """It goes through its own template and tokenizer, so that any two files can be compared."""
    asked = dataclasses.replace(eval_set, general=False, shown="none")
    gguf = Gguf(released.file, run.tools.for_checks())
    if not (released.file.path.is_file() or has_answers(run, gguf, asked)):
        raise Gone(f"{released.label} is no longer in the store")
    return scored(run, evaluate_file(run, gguf, asked, released.label, own_template=True), asked, metrics)


def replaced_by(run: Run, file: File, eval_set: EvalSet, metrics: Sequence[Metric]) -> Scores | None:
    """None where the file replaces none, or that one cannot be asked."""
    released = find(run, file) if eval_set.rows and file.role == "model" else None
    if not (released and released.ours) or file.projector:
        return None
    try:
        return scores_of(run, released, eval_set, metrics)
    except (Gone, CheckError) as error:
        run.forgive()
        run.warn(f"{file.quant} is not compared with the last release: {str(error).splitlines()[0].rstrip('.')}.")
        return None
