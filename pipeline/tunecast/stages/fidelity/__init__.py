"""How much of the tuning is in each file? Holds it against the model as trained, by the task's own metrics."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from tunecast.checks import exam as exams
from tunecast.checks import paired, readings, scores
from tunecast.checks.exam import GENERAL_LISTED, GENERAL_TOKENS, SHEET, Exam, Sheet
from tunecast.checks.record import Reading
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Stage
from tunecast.engine.step import step
from tunecast.llamacpp.eyes import Eyes
from tunecast.llamacpp.server import Server, serve
from tunecast.llamacpp.toolchain import Runtime
from tunecast.outcome import Fidelity
from tunecast.report import verdict
from tunecast.stages.judge import judge
from tunecast.stages.reference import stop_tokens
from tunecast.stages.tuning import Judged, refuse, require_helped, show
from tunecast.stages.verify import Checked
from tunecast.store.content import Content
from tunecast.tokenizer.chat import Chat

SAME_KL, SAME_TOP = 0.002, 0.98
DEGRADED_KL = 0.1


def _assess(run: Run, checked: Checked, judged: Judged) -> Checked:
    result, exam, served = run.result, judged.original.exam, checked.stage
    sheet = Sheet()
    if exam.in_full or exam.general:
        asked = exam if exam.in_full else exam.without_rows()
        sheet = Sheet.load(run.obtain(ScoreFile(served.file, served.lora, asked, served.runtime, served.eyes)).path)
    written = zip(checked.measured.trained, sheet.rows, strict=False)
    rows = [row.model_copy(update={"text": own.text}) for row, own in written] or checked.measured.trained
    found = judge(run, exam, judged.original.metrics, {"trained": judged.trained, "file": rows}).facts

    file = next(each for each in result.files if each.quant == checked.quant)
    file.metrics, file.general_kl = found.means["file"], sheet.general_kl
    file.comparisons = [*checked.beside, *found.comparisons]
    show(result, file.quant, sheet)
    if judged.on_original and (merged := result.models.get("merged")):
        merged.metrics, merged.general_kl = judged.on_original.metrics, judged.on_original.general_kl
    # A merge that moves the model on purpose is no loss, so the line is drawn from the model that was merged.
    lost = scores.figures(checked.measured.merged).kl or 0
    file.fidelity = _fidelity(bool(paired.dropped(file.comparisons)), lost, file.kl or 0, file.top1 or 0)
    pairs = [(a.text, b.text) for a, b in zip(judged.trained, rows, strict=False) if None not in (a.text, b.text)]
    differing = sum((a or "").strip() != (b or "").strip() for a, b in pairs)
    result.verdict.append(verdict.on_file(file, differing, len(pairs), lost, DEGRADED_KL, bool(checked.file.moved)))
    return checked


assess = step("verify", per_file=True)(_assess)


@step("lora", when=lambda config: config.export.lora)
def assess_lora(run: Run, lora: Checked | None, judged: Judged) -> Checked | None:
    return lora and _assess(run, lora, judged)


def _fidelity(dropped: bool, lost: float, kl: float, top1: float) -> Fidelity:
    if dropped or lost > DEGRADED_KL:
        return "degraded"
    return "same" if kl <= SAME_KL and top1 >= SAME_TOP else "close"


@step()
def conclude(run: Run, checked: Sequence[Checked]) -> None:
    """Names a type that would do for each file that does not, and holds the run to `verify.require`."""
    result, required = run.result, run.config.verify.require
    files = [file for file in result.whole_files if file.quant in [each.file.quant for each in checked]]
    for statement in result.verdict:
        if statement.word == "degraded":
            kl = next(file.kl or 0 for file in result.files if file.quant == statement.about)
            sure = (file for file in files if file.fidelity != "degraded" and not verdict.in_doubt(file))
            statement.advice.append(verdict.instead(next((file for file in sure if (file.kl or 0) < kl), None)))
    require_helped(run)
    enough = ("same",) if "same" in required else ("same", "close") if "close" in required else None
    if short := [
        each for each in result.verdict if enough and each.word in get_args(Fidelity) and each.word not in enough
    ]:
        asked = "same" if "same" in required else "close"
        refuse(run, asked, "\n".join(each.text for each in short))


@dataclass(frozen=True)
class ScoreFile(Stage[Facts]):
    """Makes `sheet.json`. Of its rows only the texts count, since `verify` has taken the rest."""

    kind = "file-exam"

    file: Content
    lora: Content | None
    exam: Exam
    runtime: Runtime
    eyes: Eyes | None = None

    def run(self, out: Path, log: Path) -> Facts:
        chat = Chat.load(self.exam.tokenizer.path)
        exam = dataclasses.replace(self.exam, stops=tuple(stop_tokens(chat, self.exam.stops)))
        examples, standard = exam.examples(), exam.general_rows()
        asked = [(each.prompt_ids, exam.room(each)) for each in examples]
        asked += [(prompt, GENERAL_TOKENS) for prompt in exams.shown(standard)]
        scored = [(row.example.prompt_ids, row.example.answer_ids) for row in standard]
        longest = max([len(ids) + room for ids, room in asked] + [len(a) + len(b) for a, b in scored])
        options = ["--lora", self.lora.path] if self.lora else []
        with serve(self.runtime, self.file.path, log, longest, len(asked) + len(scored), options, self.eyes) as server:
            written = _write(server, asked)
            raws = readings.side_by_side(
                server, lambda each: readings.along(server, *each, GENERAL_LISTED), scored, "general prompts"
            )
        for raw, answer in zip(raws, written[len(examples) :], strict=False):
            raw.greedy = answer
        texts = [Reading(log_probabilities=[], top=[], answer=[], greedy=ids) for ids in written]
        sheet = Sheet(
            rows=[exam.mark(chat, *pair) for pair in zip(examples, texts, strict=False)],
            general=exam.mark_general(
                chat, standard, [raw.at(row.top_ids) for raw, row in zip(raws, standard, strict=True)]
            ),
        )
        (out / SHEET).write_text(sheet.model_dump_json(), encoding="utf-8")
        return Facts()


def _write(server: Server, asked: Sequence[tuple[list[int], int]]) -> list[list[int]]:
    return readings.side_by_side(server, lambda each: server.complete(*each)["tokens"], asked, "answering")
