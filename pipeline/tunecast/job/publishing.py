"""Gathers a run's figures, and hands the files that passed to the output folder."""

import time

from tunecast.checks import scores
from tunecast.config.quants import AUTO
from tunecast.config.schema import Config
from tunecast.job.exporting import Export, Exporting, summary
from tunecast.results import Answers, FileResult, StageResult
from tunecast.stages.convert import MODEL
from tunecast.stages.publish import Bundle, Entry
from tunecast.store import files, output, records
from tunecast.store.artifacts import Artifact
from tunecast.store.content import UNKNOWN
from tunecast.store.hashing import digest

ANSWERS_KEPT = 200


def file_name(config: Config, quant: str) -> str:
    return f"{config.name}-{quant}.gguf"


def describe_training(job: Exporting) -> None:
    result, trained = job.run.result, job.trained
    if job.run.planning:
        return
    curves = files.read_json(trained.adapter.path / "training.json") or {}
    result.loss, result.eval_loss = (list(map(tuple, curves.get(name, ()))) for name in ("loss", "eval_loss"))
    result.versions = {
        **trained.adapter.manifest.versions,
        "llama.cpp": job.tools.runtime.version.removeprefix("llama.cpp "),
    }
    recorded = summary(trained.reference)
    rows = {"base": recorded.base[: job.samples], "trained": recorded.trained[: job.samples]}
    result.models = {name: scores.figures(scored) for name, scored in rows.items()}
    result.answers = [Answers(prompt=asked, expected=answer, answers={}) for asked, answer in recorded.questions]
    del result.answers[min(job.samples, ANSWERS_KEPT) :]
    for name, scored in rows.items():
        _add_answers(job, name, scored)


def describe_file(job: Exporting, export: Export) -> None:
    result, config = job.run.result, job.config
    result.extend(export.findings, file_name(config, export.quant))
    if job.run.planning or not export.measured:
        return
    if job.moved:
        result.models["merged"] = scores.figures(summary(job.moved).drift[: job.samples])
    figures = scores.figures(export.measured.trained).model_dump() if export.measured.trained else {}
    made = {key: value for key, value in export.quantized.facts.items() if key != "sha256"}
    stamped = export.stamped
    result.files.append(
        FileResult(path=stamped.path / MODEL, quant=export.quant, bytes=stamped.manifest.bytes, imatrix=export.imatrix,
                   sha256=stamped.facts["sha256"], **figures, **made)
    )  # fmt: skip
    _add_answers(job, export.quant, export.measured.trained)
    chosen = AUTO in config.export.quants and export.quant not in (*config.export.quants, "LoRA")
    if chosen and not config.export.max_size and export.measured.merged:
        kl = scores.figures(export.measured.merged).kl or 0
        if kl > config.export.budget:
            result.warn(
                f"{export.quant} met the budget on the rows it was chosen on, but has KL {kl:.4f} on the others."
            )


def _add_answers(job: Exporting, name: str, scored: list[scores.RowScore]) -> None:
    for row, score in zip(job.run.result.answers, scored, strict=False):
        if score.text is not None:
            row.answers[name] = score.text


def publish(job: Exporting, exports: list[Export], merged: Artifact) -> None:
    config, run, trained = job.config, job.run, job.trained
    run.reach("publish")
    entries = [Entry(file_name(config, each.quant), each.stamped.part(MODEL), each.quant) for each in exports]
    entries.append(Entry("tokenizer", trained.tokenizer.part("tokenizer")))
    entries.append(Entry("adapter", trained.adapter.part("adapter")))
    entries += [Entry("merged", merged.part())] * config.export.merged
    known = all(each.measured for each in exports)
    stage = Bundle(
        entries=tuple(entries),
        system=config.data.system,
        model=job.origin.model.name,
        base={"base": trained.base.form, "double_quant": trained.base.double_quant},
        context=config.export.context_length,
        longest=trained.data.facts.get("longest", 0) if trained.data else 0,
        verdict=f"#{digest([check.model_dump() for check in run.result.checks]) if known else UNKNOWN}",
        result=run.result,
    )
    bundle = run.step(stage)
    began = time.monotonic()
    if bundle.made and (difference := output.difference(config.output, bundle)):
        if run.planning:
            run.note(StageResult(name="publish", status="pending", reason=difference))
            return
        run.about_to_work()
        if config.export.merged:
            run.need(merged)
        output.deliver(run.store, bundle, config.output)
        run.note(
            StageResult(name="publish", status="ran", reason=difference, seconds=round(time.monotonic() - began, 2))
        )
    if run.planning:
        return
    used = [*run.used, *run.adopted]
    records.save_release(
        run.store,
        records.Release(name=config.name, output=str(config.output), bundle=bundle.manifest.id, artifacts=used),
    )
    for file in run.result.files:
        file.path = config.output / file_name(config, file.quant)
    run.result.output, run.result.report = config.output, config.output / "report.html"
