"""Stops a file that is worse than the last published one."""

from dataclasses import dataclass
from pathlib import Path

from tunecast.checks import prompts, readings, scores
from tunecast.checks.metrics import Metric
from tunecast.config.schema import Config
from tunecast.data.encode import Example, read_examples
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Stage
from tunecast.engine.step import step
from tunecast.errors import CheckError, InputError
from tunecast.llamacpp import header as headers
from tunecast.llamacpp import vocabulary as fields
from tunecast.llamacpp.server import Server, serve
from tunecast.llamacpp.toolchain import Runtime
from tunecast.outcome import Findings
from tunecast.stages.data import Data
from tunecast.stages.publish import Bundle
from tunecast.stages.reference import Recorded
from tunecast.stages.values import MODEL, File
from tunecast.stages.verify import Checked, file_name
from tunecast.store import records
from tunecast.store.content import Content


class GateFacts(Facts):
    scores: list[float]
    """For each row, higher being better."""
    weights: list[int]


@step("gate", when=lambda config: config.gate, per_file=True)
def gate(run: Run, checked: Checked, data: Data | None, reference: Recorded) -> Checked:
    assert data
    run.result.extend(verdict := _compare(run, checked.file, data, reference.samples), file_name(run, checked.file))
    if verdict.failures:
        run.note(run.step.model_copy(update={"status": "failed", "reason": verdict.failures[0].detail}))
        raise CheckError(
            f"The gate stopped {checked.quant}, so nothing was published.\n{verdict.failure_text()}\n"
            f"The file is at {checked.file.content.path}"
        )
    return checked


def metric(config: Config) -> tuple[str, Content | None]:
    """Called before training too, so that a mistake in the gate's settings costs no time."""
    assert config.gate
    if not (config.data.train or config.data.eval):
        raise InputError("A gate needs held-out rows. Set data.eval.")
    if config.gate.against:
        headers.read(Path(config.gate.against))
    script, _, name = config.gate.metric.rpartition(":")
    return name, Metric.of(name, script or None).script


def _compare(run: Run, new_file: File, data: Data, samples: int) -> Findings:
    findings, config = Findings(), run.config
    assert config.gate
    if not (older := _rival(run, new_file)):
        findings.skip("gate", f"no earlier file of {config.name} has been published")
        return findings
    name, script = metric(config)
    scored = []
    for file in (new_file.content, older[0]):
        settings = samples, config.verify.max_tokens, name, script, run.tools.for_checks()
        scored.append(run.obtain(ScoreForGate(file, data.part("held_out.jsonl"), *settings)).facts)
    new, old = (each.scores for each in scored)
    weights = scored[0].weights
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
        return file.part(MODEL), f"release {number}" + f" in {release.output}" * (release.output != here)
    return None


@dataclass(frozen=True)
class ScoreForGate(Stage[GateFacts]):
    """Scores a GGUF on the held-out rows through its own template and tokenizer, so that any two can be compared."""

    kind = "gate"

    file: Content
    held_out: Content
    samples: int
    max_tokens: int
    metric: str
    """loss, exact_match, tool_call, or the name of a function in `script`."""
    script: Content | None
    runtime: Runtime

    def run(self, out: Path, log: Path) -> GateFacts:
        examples = read_examples(self.held_out.path, self.samples)
        if self.metric != "loss" or self.script:
            examples = [each for each in examples if each.answer is not None]
        if len(examples) < 2 or (self.metric == "tool_call" and not any(each.calls for each in examples)):
            raise InputError(f"gate.metric {self.metric} needs held-out rows that it can judge. Add some to data.eval.")
        header = headers.read(self.file.path)
        end = header.get(fields.EOT, header.get(fields.EOS))
        longest = 2 * max(len(each.prompt_ids) + len(each.answer_ids) for each in examples) + 64
        with serve(self.runtime, self.file.path, log, longest, len(examples)) as server:
            if self.metric == "loss" and not self.script:
                found = readings.side_by_side(
                    server, lambda each: self._likelihood(server, each, end), examples, "gate"
                )
                return GateFacts(
                    scores=found, weights=[min(len(each.answer_ids), self.max_tokens) for each in examples]
                )
            answers = readings.side_by_side(server, lambda each: _answer(server, each), examples, "gate")
        found = Metric(self.metric, self.script).scores(answers, examples)
        return GateFacts(scores=found, weights=[1] * len(found))

    def _likelihood(self, server: Server, example: Example, end: int) -> float:
        prompt, answer = example.prompt_ids, example.answer_ids
        if example.messages and example.answer is not None:
            text = prompts.runtime_prompt(server, example)
            prompt = server.tokenize(text, as_prompt=True)
            answer = [*server.tokenize(text + example.answer, as_prompt=True)[len(prompt) :], end]
        return sum(readings.along(server, prompt, answer[: self.max_tokens]).answer)


def _answer(server: Server, example: Example) -> str:
    prompt = server.tokenize(prompts.runtime_prompt(server, example), as_prompt=True)
    reply = server.complete(prompt, len(example.answer_ids) + 16)
    # Unlike the reply's own text, this keeps special tokens, which some templates put before a tool call.
    written = reply["tokens"][: -1 if reply["stop_type"] == "eos" else None]
    return server.text(written)
