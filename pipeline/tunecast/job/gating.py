"""Stops a file that is worse than the last published one."""

from pathlib import Path

from tunecast.checks import scores
from tunecast.config.schema import Config
from tunecast.errors import InputError
from tunecast.job.exporting import Export, Exporting
from tunecast.llamacpp import header as headers
from tunecast.results import Findings
from tunecast.stages.convert import MODEL
from tunecast.stages.gate import ScoreForGate, load_function
from tunecast.store import records
from tunecast.store.content import Content


def metric(config: Config) -> tuple[str, Content | None]:
    """Called before training too, so that a mistake in the gate's settings costs no time."""
    assert config.gate
    if not (config.data.train or config.data.eval):
        raise InputError("A gate needs held-out rows. Set data.eval.")
    if config.gate.against:
        headers.read(Path(config.gate.against))
    script, _, name = config.gate.metric.rpartition(":")
    if script and not Path(script).is_file():
        raise InputError(f"gate.metric names the file {script}, which is not there.")
    if script:
        load_function(Path(script), name)
    return name, Content.of_file(Path(script)) if script else None


def gate(job: Exporting, export: Export) -> Findings:
    findings, config, data = Findings(), job.config, job.trained.data
    assert config.gate and data
    job.run.reach("gate")
    if not (older := _rival(job, export)):
        findings.skip("gate", f"no earlier file of {config.name} has been published")
        return findings
    name, script = metric(config)
    scored = []
    for file in (export.stamped.part(MODEL), older[0]):
        settings = job.samples, config.verify.max_tokens, name, script, job.tools.for_checks()
        scored.append(job.run.step(ScoreForGate(file, data.part("held_out.jsonl"), *settings), quant=export.quant))
    if not all(each.made for each in scored):
        return findings
    new, old = (each.facts["scores"] for each in scored)
    weights = scored[0].facts["weights"]
    drop, error = scores.ratio([before - now for now, before in zip(new, old, strict=True)], weights)
    low, high = drop - scores.Z_95 * error, drop + scores.Z_95 * error
    sign = -1 if name == "loss" and not script else 1
    stated = (
        f"{name} is {sign * sum(new) / sum(weights):.4f}, against {sign * sum(old) / sum(weights):.4f} for {older[1]}: "
        f"a drop of {drop:+.4f} (95% interval {low:+.4f} to {high:+.4f}, "
        f"{len(new)} rows, limit {config.gate.max_drop:g})"
    )
    findings.add("gate", stated if drop > config.gate.max_drop and low > 0 else None, stated)
    if drop > config.gate.max_drop and low <= 0:
        findings.warn(
            f"The gate's drop is past its limit but within noise. More verify.samples would settle it: {stated}."
        )
    return findings


def _rival(job: Exporting, export: Export) -> tuple[Content, str] | None:
    """The named file, or the last published one of the same type. A file is never its own rival.

    This output folder's releases come first, since another project may use the same name.
    """
    assert job.config.gate
    if job.config.gate.against:
        return Content.of_file(Path(job.config.gate.against)), Path(job.config.gate.against).name
    store = job.run.store
    here, history = str(job.config.output), enumerate(records.releases(store, job.config.name), 1)
    for number, release in sorted(history, key=lambda each: (each[1].output == here, each[0]), reverse=True):
        bundle = store.find(release.bundle)
        published = bundle.facts["files"] if bundle else {}
        if export.stamped.manifest.id in published.values():
            continue
        chosen = published.get(export.quant) or next(
            (each for quant, each in published.items() if quant != "LoRA"), None
        )
        file = store.find(chosen) if chosen else None
        if not file or store.damage(file):
            raise InputError(f"The gate cannot find release {number} in the store. Name a file with gate.against.")
        return file.part(MODEL), f"release {number}" + f" in {release.output}" * (release.output != here)
    return None
