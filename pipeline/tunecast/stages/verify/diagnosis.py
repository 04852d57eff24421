"""When a file fails, walks along the chain that made it to the first stage at which the model changed."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecast.checks import scores
from tunecast.engine.run import NotYet, Run
from tunecast.engine.stage import Facts, Stage
from tunecast.engine.step import step
from tunecast.errors import CheckError
from tunecast.stages.reference import Recorded
from tunecast.stages.values import File, Tuned
from tunecast.stages.verify import MEASURED, Checked, Measured, Standard, Verify, judge
from tunecast.store.content import Content
from tunecast.tokenizer.chat import Chat
from tunecast.vision.sight import Sight

FADED = (
    "A change that is small beside a type's steps is rounded away, above all on NF4 weights. Choose a larger type, set "
    "export.fit=true or merge.onto=original, or train with train.base=16bit."
)
BEHAVIOUR = {"probabilities", "adapter", "generation", "runs"}


def stop_on_failure(run: Run, files: Sequence[Checked], tuned: Tuned, reference: Recorded) -> None:
    if not (failed := [each for each in files if each.findings.failures]):
        return
    lines = [f"{each.quant} failed its checks:\n{each.findings.failure_text()}" for each in failed]
    with contextlib.suppress(NotYet):
        stage = _first_change(run, failed[0].file, tuned, reference)
        lines.append(f"The model first changed at the {stage} stage. Nothing was published, and the training is kept.")
        faded = any(check.name == "adapter" for check in failed[0].findings.failures)
        lines += [FADED if faded else "Choose a larger type, or raise verify.max_kl to accept the loss."] * (
            stage == "quantize"
        )
    lines += [f"{each.quant} passed, and is at {each.file.content.path}" for each in files if each not in failed]
    raise CheckError("\n".join(lines))


require_sound = step()(stop_on_failure)


def _first_change(run: Run, file: File, tuned: Tuned, reference: Recorded) -> str:
    def failures(stage: Stage[Facts], of: File) -> set[str]:
        return {check.name for check in judge(run, of, Measured.load(run.obtain(stage, "diagnose").path)).failures}

    for at, link in enumerate(file.chain[:-1]):
        if link.quant is None:
            continue
        earlier = dataclasses.replace(file, chain=file.chain[: at + 1], quant=link.quant)
        stage = dataclasses.replace(Verify.of(run, earlier, tuned, reference), own_template=False)
        if not (found := failures(stage, earlier)):
            continue
        # Loading a folder in torch is slow, so it is done only to tell its fault from the converter's.
        if (folder := file.chain[at - 1]).quant is None and found & BEHAVIOUR:
            in_torch = VerifyMerged(
                folder.made.part(), tuned.embedding_rows, stage.standard, run.config.trust_remote_code, tuned.base.sight
            )
            return folder.step if failures(in_torch, earlier) else link.step
        return link.step
    return file.chain[-1].step


@dataclass(frozen=True)
class VerifyMerged(Stage[Facts]):
    """Scores the merged folder in torch, to tell a fault of the merge from one of the converter."""

    kind = "verify-merged"
    worker = "model"

    merged: Content
    rows: int
    standard: Standard
    trust_remote_code: bool
    sight: Sight | None = None

    def run(self, out: Path, log: Path) -> Facts:
        from tunecast.checks.recording import Recorder
        from tunecast.model.base import Base

        reference, _, rows = self.standard.load()
        base = Base(self.merged, "16bit", trust_remote_code=self.trust_remote_code, sight=self.sight)
        found = Recorder(base, None, self.rows, "auto", reference.stops, self.standard.max_tokens).read(rows)
        decode = Chat.load(self.standard.tokenizer.path).decode
        scored = [scores.score(row, reading, reference.stops, decode) for row, reading in zip(rows, found, strict=True)]
        (out / MEASURED).write_text(Measured(merged=scored).model_dump_json(), encoding="utf-8")
        return Facts()
