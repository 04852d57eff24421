"""Stops a file that is worse than the last published one."""

import dataclasses
from pathlib import Path

from tunecast.config.schema import Config
from tunecast.engine import Run, step
from tunecast.errors import CheckError, InputError
from tunecast.evaluation import compare
from tunecast.llamacpp import header as headers
from tunecast.outcome import Findings
from tunecast.stages import last_release
from tunecast.stages.data import Data
from tunecast.stages.fidelity import Checked, file_name
from tunecast.stages.last_release import Released
from tunecast.stages.original import gate_metric
from tunecast.stages.tuning import Baseline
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
    if config.gate and not (config.has_training_rows or config.data.eval):
        raise InputError("A gate needs held-out rows. Set data.eval.")
    if config.gate and config.gate.against:
        headers.read(Path(config.gate.against))


def _compare(run: Run, checked: Checked, data: Data, baseline: Baseline) -> Findings:
    findings, settings, metric = Findings(), run.config.gate, gate_metric(run.config)
    assert settings
    named = Released(Content.of_file(Path(settings.against)), Path(settings.against).name) if settings.against else None
    if not (older := named or last_release.find(run, checked.file)):
        findings.skip("gate", f"no earlier file of {run.config.name} has been published")
        return findings
    rows, samples = data.part("held_out.jsonl"), baseline.reference.samples
    eval_set, new = dataclasses.replace(baseline.eval_set, rows=rows, samples=samples), checked.scores.measures
    if all_leaked := checked.scores.leaked.count(False) < 2 and any(checked.scores.leaked):
        findings.warn("The gate has only rows that were also trained on, which flatters the new file.")
        eval_set = dataclasses.replace(eval_set, task=None)
    if all_leaked or not baseline.eval_set.rows:
        new = last_release.scores_of(run, Released(checked.file.content, checked.quant), eval_set, [metric]).measures
    try:
        old = last_release.scores_of(run, older, eval_set, [metric]).measures
    except last_release.Gone as error:
        raise InputError(f"The gate cannot find {older.label} in the store. Name a file with gate.against.") from error
    compared = compare.compare(old, {metric.name: new.get(metric.name, {})})
    if not compared or (metric.name == "tool_call" and not any(each.calls for each in eval_set.examples())):
        raise InputError(f"gate.metric {metric.name} needs held-out rows that it can score. Add some to data.eval.")
    [found], sign = compared, 1 if compared[0].lower_is_better else -1
    drop, (low, high) = sign * (found.after - found.before) + 0.0, sorted(sign * end + 0.0 for end in found.interval)
    stated = (
        f"{metric.name.rpartition(':')[2]} is {found.after:.4f}, against {found.before:.4f} for {older.label}: "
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
