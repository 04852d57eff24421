"""Runs a GGUF in llama-server and holds it against the reference. Thresholds are applied afterwards, for free."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from tunecast.checks import metadata, prompts, readings, scores, soundness, token_ids
from tunecast.checks.readings import Raw
from tunecast.checks.record import Reference, ReferenceRow, greedy_limit, known_start
from tunecast.checks.scores import RowScore
from tunecast.config.quants import QUANTS
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Stage
from tunecast.engine.step import step
from tunecast.llamacpp import header as headers
from tunecast.llamacpp import vocabulary as fields
from tunecast.llamacpp.eyes import IMAGE_BATCH, Eyes
from tunecast.llamacpp.header import Damaged, Header
from tunecast.llamacpp.server import Refused, Server, serve
from tunecast.llamacpp.toolchain import Runtime
from tunecast.model import config_files
from tunecast.outcome import Comparison, FileResult, Findings
from tunecast.stages.reference import Recorded, Summary, add_answers
from tunecast.stages.values import File, Tuned
from tunecast.stages.verify import generation, images
from tunecast.store.content import Content, unkeyed
from tunecast.tokenizer.chat import Chat
from tunecast.vision.sight import has_images

MEASURED = "measured.json"
ADVICE = "The export changed it."


class Measured(BaseModel):
    findings: Findings = Findings()
    trained: list[RowScore] = []
    """Against the model as trained."""
    merged: list[RowScore] = []
    """Against the model that was merged, which is the same one unless the merge moved it on purpose."""

    @classmethod
    def load(cls, folder: Path) -> "Measured":
        return cls.model_validate_json((folder / MEASURED).read_bytes())

    def verdict(self, max_kl: float, against: str) -> Findings:
        findings = self.findings.model_copy(deep=True)
        if self.merged:
            findings.extend(scores.judge(self.merged, max_kl, against))
        return findings


@dataclass(frozen=True)
class Checked:
    file: File
    measured: Measured
    findings: Findings
    stage: "Verify"
    beside: Sequence[Comparison] = ()
    """With the model as trained, on rows other than the reference's."""

    @property
    def quant(self) -> str:
        return self.file.quant


@step("verify", per_file=True)
def verify(run: Run, file: File, tuned: Tuned, reference: Recorded) -> Checked:
    measured = Measured.load(run.obtain(stage := Verify.of(run, file, tuned, reference)).path)
    if file.moved:
        run.result.models["merged"] = scores.figures(Summary.of(file.moved).drift[: reference.samples])
    if file.budget and measured.merged and (kl := scores.figures(measured.merged).kl or 0) > file.budget:
        run.result.warn(f"{file.quant} met the budget on the rows it was chosen on, but has KL {kl:.4f} on the others.")
    return report(run, Checked(file, measured, judge(run, file, measured), stage))


def limit(run: Run, quant: str) -> float:
    return run.config.verify.max_kl or QUANTS[quant].max_kl


def judge(run: Run, file: File, measured: Measured) -> Findings:
    findings = measured.verdict(limit(run, file.quant), "the merged model" if file.moved else "the model as trained")
    findings.not_run = [each for each in findings.not_run if not (each.name == "adapter" and run.config.whole)]
    return findings


def file_name(run: Run, file: File) -> str:
    return f"{run.config.name}-{file.quant}.gguf"


def report(run: Run, checked: Checked) -> Checked:
    file, scored = checked.file, checked.measured.trained
    run.result.extend(checked.findings, file_name(run, file))
    names = ("quant", "role", "sha256", "imatrix", "bits_per_weight", "fallbacks", "kl_before_fit", "unfitted")
    told = {name: getattr(file, name) for name in names}
    figures = scores.figures(scored).model_dump() if scored else {}
    run.result.files.append(FileResult(path=file.content.path, bytes=file.made.manifest.bytes, **told, **figures))
    add_answers(run.result.answers, file.quant, scored)
    if failures := checked.findings.failures:
        run.note(run.step.model_copy(update={"status": "failed", "reason": failures[0].detail}))
    return checked


@dataclass(frozen=True)
class Standard:
    """What a file is held against."""

    reference: Content
    merged_reference: Content | None
    tokenizer: Content
    samples: int
    max_tokens: int
    first: int = 0
    """The first of the reference's rows to use."""

    @classmethod
    def of(cls, run: Run, file: File, tuned: Tuned, reference: Recorded) -> "Standard":
        return cls(
            reference=reference.made.part("reference.json"),
            merged_reference=file.moved.part("reference.json") if file.moved else None,
            tokenizer=tuned.tokenizer,
            samples=reference.samples,
            max_tokens=run.config.verify.max_tokens,
        )

    def load(self) -> tuple[Reference, list[ReferenceRow], list[ReferenceRow]]:
        reference = Reference.load(self.reference.path)
        merged = Reference.load(self.merged_reference.path) if self.merged_reference else reference
        end = min(self.first + self.samples, len(merged.rows))
        return reference, reference.rows[self.first : end], merged.rows[self.first : end]


@dataclass(frozen=True)
class Verify(Stage[Facts]):
    """Makes `measured.json`. Without `model_config` it takes the figures only, and checks nothing else."""

    kind = "verify"

    file: Content
    quant: str
    standard: Standard
    runtime: Runtime
    model_config: Content | None = None
    accept_differences: bool = False
    own_template: bool = False
    """Whether the user gave the file another template than training's."""
    lora: Content | None = None
    eyes: Eyes | None = None
    repeatable: bool = unkeyed(default=False)
    """Reads one row at a time, as rows that share a pass round by how they happen to meet. A stored reading stands."""

    @classmethod
    def of(cls, run: Run, file: File, tuned: Tuned, reference: Recorded) -> "Verify":
        return cls(
            file=file.content,
            quant=file.quant,
            standard=Standard.of(run, file, tuned, reference),
            runtime=run.tools.for_checks(),
            model_config=tuned.source.model_config,
            accept_differences=run.config.verify.accept_token_differences,
            own_template=bool(run.config.export.chat_template),
            eyes=file.eyes,
        )

    def run(self, out: Path, log: Path) -> Facts:
        measured = Measured()
        try:
            self.measure(measured, log)
        except (Refused, Damaged) as error:
            loaded = any(check.name == "loads" for check in measured.findings.checks)
            measured.findings.add("runs" if loaded else "loads", str(error), "")
        (out / MEASURED).write_text(measured.model_dump_json(), encoding="utf-8")
        return Facts()

    def measure(self, measured: Measured, log: Path) -> None:
        findings, chat = measured.findings, Chat.load(self.standard.tokenizer.path)
        reference, rows, merged = self.standard.load()
        header = headers.read(self.file.path)
        if self.model_config:
            findings.extend(soundness.check(header, ADVICE))
            read_back = metadata.read_with_gguf_package(self.file.path, header)
            findings.extend(metadata.check_vocabulary(read_back, chat, ADVICE))
            findings.extend(metadata.check_rope(header, config_files.pinned(self.model_config.path, 0, "")))
        longest = max(len(row.example.prompt_ids) + len(row.example.answer_ids) for row in rows) + 16
        longest = max(longest, IMAGE_BATCH) if self.eyes else longest
        options = ["--check-tensors", *(["--lora", self.lora.path] if self.lora else [])]
        at_once = 1 if self.repeatable else len(rows)
        with serve(self.runtime, self.file.path, log, longest, at_once, options, self.eyes) as server:
            findings.add("loads", None, "llama-server loads it, and no tensor holds NaN or infinity")
            if self.model_config:
                self._check_text(server, chat, header, reference, rows, findings)
            raws = self._read(server, rows, reference.stops)
            if self.model_config:
                findings.extend(generation.check(server, chat, merged, raws, reference.stops))
                if self.eyes:
                    findings.extend(images.check(server, self.eyes.sight, rows, raws))
        for scored, against in ((measured.trained, rows), (measured.merged, merged)):
            pairs = zip(against, raws, strict=True)
            scored += [scores.score(row, raw.at(row.top_ids), reference.stops, chat.decode) for row, raw in pairs]

    def _check_text(
        self,
        server: Server,
        chat: Chat,
        header: Header,
        reference: Reference,
        rows: list[ReferenceRow],
        findings: Findings,
    ) -> None:
        findings.extend(token_ids.check_probes(server, chat, reference.probes, ADVICE))
        examples = [row.example for row in rows if row.example.messages]
        if examples:
            prompt_ids = [
                (each.prompt, chat.encode(each.prompt) if has_images(each.prompt_ids) else each.prompt_ids)
                for each in examples
            ]
            findings.extend(token_ids.check_rows(server, chat, prompt_ids, "held-out prompts", self.accept_differences))
        standard = prompts.standard_examples(header.get(fields.TEMPLATE), chat.definition.roles, chat.encode)
        bos = prompts.bos_of(header)
        if self.own_template and (differences := prompts.check_prompts(server, examples, bos, "").failures):
            findings.warn(f"export.chat_template does not build training's prompts: {differences[0].detail}".strip())
        findings.extend(prompts.check_prompts(server, standard + ([] if self.own_template else examples), bos, ADVICE))
        findings.extend(prompts.check_stops(server, {each: chat.decode([each]) for each in reference.stops}, ADVICE))

    def _read(self, server: Server, rows: Sequence[ReferenceRow], stops: Sequence[int]) -> list[Raw]:
        def read(index: int) -> Raw:
            example = rows[index].example
            raw = readings.along(server, example.prompt_ids, example.answer_ids[: len(rows[index].top_ids)])
            limit = greedy_limit(index, example, raw.top, self.standard.max_tokens) if self.model_config else 0
            if limit:
                raw.greedy = known_start(example, raw.top)
                if raw.greedy[-1] not in stops and len(raw.greedy) < limit:
                    raw.greedy += server.complete(example.prompt_ids + raw.greedy, limit - len(raw.greedy))["tokens"]
            return raw

        return readings.side_by_side(server, read, range(len(rows)), f"checking {self.quant}")
