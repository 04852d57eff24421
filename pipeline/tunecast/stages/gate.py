"""Stops a file that is worse than the last published one."""

import dataclasses
from pathlib import Path

from tunecast.config.schema import Config
from tunecast.engine import Run, step
from tunecast.errors import CheckError, InputError
from tunecast.evaluation import compare
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.server import Gguf
from tunecast.outcome import Findings
from tunecast.stages.data import Data
from tunecast.stages.evaluate import evaluate_file, scored
from tunecast.stages.fidelity import Checked, file_name
from tunecast.stages.original import gate_metric
from tunecast.stages.publish import Bundle
from tunecast.stages.tuning import Baseline
from tunecast.stages.values import MODEL, File
from tunecast.store import records
from tunecast.store.content import Content


@step("gate", when=lambda config: config.gate, per_file=True)
def gate(run: Run, checked: Checked, data: Data | None, baseline: Baseline) -> Checked:
    assert data
    run.add_checks(findings := _compare(run, checked, data, baseline), file_name(run, checked.file))
    if findings.failures:
        raise CheckError(
            f"The gate stopped {checked.quant}, so nothing was published.\n{findings.failure_text()}\n"
            f"The file is at {checked.file.content.path}"
        )
    return checked


def check_settings(config: Config) -> None:
    """Before training, so that a mistake costs no time."""
    if config.gate and not (config.data.train or config.data.eval):
        raise InputError("A gate needs held-out rows. Set data.eval.")
    if config.gate and config.gate.against:
        headers.read(Path(config.gate.against))


def _compare(run: Run, checked: Checked, data: Data, baseline: Baseline) -> Findings:
    """The older file goes through its own template and tokenizer, so that any two can be compared."""
    findings, settings, metric = Findings(), run.config.gate, gate_metric(run.config)
    assert settings
    if not (older := _rival(run, checked.file)):
        findings.skip("gate", f"no earlier file of {run.config.name} has been published")
        return findings
    rows, samples = data.part("held_out.jsonl"), baseline.reference.samples
    eval_set = dataclasses.replace(baseline.eval_set, rows=rows, samples=samples, general=False, shown="none")

    def measures(file: Content, label: str) -> compare.Measures:
        answers = evaluate_file(run, Gguf(file, run.tools.for_checks()), eval_set, label, own_template=True)
        return scored(run, answers, eval_set, [metric]).measures

    new = checked.scores.measures if baseline.eval_set.rows else measures(checked.file.content, checked.quant)
    old = measures(*older)
    compared = compare.compare(old, {metric.name: new.get(metric.name, {})})
    if not compared or (metric.name == "tool_call" and not any(each.calls for each in eval_set.examples())):
        raise InputError(f"gate.metric {metric.name} needs held-out rows that it can score. Add some to data.eval.")
    [found], sign = compared, 1 if metric.name == compare.LOSS else -1
    drop, (low, high) = sign * (found.after - found.before) + 0.0, sorted(sign * end + 0.0 for end in found.interval)
    stated = (
        f"{metric.name.rpartition(':')[2]} is {found.after:.4f}, against {found.before:.4f} for {older[1]}: "
        f"a drop of {drop:+.4f} (95% interval {low:+.4f} to {high:+.4f}, "
        f"{found.rows} rows, limit {settings.max_drop:g})"
    )
    # No test can tell a drop on five rows from noise, but one in every row is not let through.
    sure = found.finding or all(
        sign * (row.value - old[metric.name][at].value) > 0 for at, row in new[metric.name].items()
    )
    findings.add("gate", stated if drop > settings.max_drop and sure else None, stated)
    if drop > settings.max_drop and not sure:
        findings.warn(
            f"The gate's drop is past its limit but within noise. More verify.samples would settle it: {stated}."
        )
    return findings


def _rival(run: Run, new_file: File) -> tuple[Content, str] | None:
    """The named file, or the last published one of the same type. A file is never its own rival.

    This output folder's releases come first, since another project may use the same name.
    """
    assert run.config.gate
    if run.config.gate.against:
        return Content.of_file(Path(run.config.gate.against)), Path(run.config.gate.against).name
    store = run.store
    here, history = str(run.config.output), records.numbered(records.releases(store, run.config.name))
    for number, release in reversed(sorted(history, key=lambda each: each[1].output == here)):  # noqa: C413 (ties too)
        bundle = store.find(release.bundle)
        published = Bundle.read(bundle).facts.files if bundle else {}
        if new_file.made.manifest.id in published.values():
            continue
        chosen = published.get(new_file.quant) or next(iter(published.values()), None)
        file = store.find(chosen) if chosen else None
        if not file or store.damage(file):
            raise InputError(f"The gate cannot find release {number} in the store. Name a file with gate.against.")
        return file.part(MODEL), f"release {number}" + ("" if release.output == here else f" in {release.output}")
    return None
