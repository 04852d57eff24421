"""The whole job, from top to bottom. The flows, the command line and the Python API all run this."""

from tunecast.config.quants import AUTO, QUANTS
from tunecast.config.schema import Config
from tunecast.engine.runner import Runner
from tunecast.errors import CheckError, InputError
from tunecast.job import diagnosis, exporting, gating, origin, publishing, training
from tunecast.job.choosing import Choosing
from tunecast.job.exporting import Export, Exporting
from tunecast.job.training import Trained, Training
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.tools import Tools
from tunecast.model.base import Base
from tunecast.results import StageResult
from tunecast.stages.convert import MODEL
from tunecast.stages.lora import NOT_PLAIN
from tunecast.store.artifacts import Artifact


def job(config: Config, run: Runner, tools: Tools, adapter_id: str | None = None) -> None:
    _refuse_conflicts(config)
    source = origin.find(config, run.store, fetch=not run.planning)
    run.result.model = source.model.name
    run.result.warn(*source.warnings)
    trained = _train(Training(config, source, run, tools, adapter_id))
    export = Exporting(config, source, run, tools, trained)
    publishing.describe_training(export)
    _export(export)


def _train(job: Training) -> Trained:
    config, run = job.config, job.run
    files = job.data_files()
    if not (run.may_train or job.origin.adapter or run.store.notes("runs") or run.store.all("train")):
        raise InputError(training.NO_ADAPTER)
    tokenizer = job.tokenizer()
    data = job.data(tokenizer, files)
    recorded = job.stored_adapter(tokenizer, data) if data and not (run.may_train or job.origin.adapter) else None

    architecture = job.architecture()
    adapter, rows = (
        job.imported(tokenizer, architecture) if job.origin.adapter else (None, tokenizer.facts.get("rows", 0))
    )
    vocabulary = job.vocabulary(tokenizer, rows)
    job.preflight(tokenizer, vocabulary, data)
    if vocabulary.made and config.export.stop and not run.planning:
        rehearsed = headers.read(vocabulary.path / "vocabulary.gguf")
        exporting.serving(config, data).apply(rehearsed, rehearsed)

    if adapter is None:
        assert data
        adapter = run.adopt(recorded, "train") if recorded else job.train(tokenizer, data, architecture)
        job.remember(tokenizer, data, adapter)
    elif not data:
        run.result.warn(
            "No sample rows were given, so the prompt format that the adapter was trained on is unverified."
        )

    run.reach("reference")
    weights = job.origin.model.weights(fetch=not run.planning)
    base = Base(weights, job.origin.form, job.origin.double_quant, config.trust_remote_code)
    samples = job.samples(architecture, data)
    stage = job.reference_stage(tokenizer, data, adapter, base, rows, samples)
    if not (run.planning or run.has(stage)):
        job.expect_checks(architecture, data)
    reference = training.reference(run, stage, "reference")
    if data and not job.origin.adapter:
        job.remember(tokenizer, data, adapter, reference)
    return Trained(tokenizer, data, architecture, vocabulary, adapter, base, rows, reference, stage, samples)


def _export(job: Exporting) -> None:
    config, run = job.config, job.run
    merged = job.merge(job.base_to_merge())
    converted = job.convert(merged)
    spent = [] if config.export.merged else [merged]
    job.free(*spent)

    wanted = {quant: job.wants_imatrix(quant) for quant in config.export.quants if quant != AUTO}
    if AUTO in config.export.quants:
        wanted |= dict([Choosing(job, converted).choose()])
    quantized = {quant: job.quantize(converted, quant, imatrix) for quant, imatrix in wanted.items()}
    job.free(*spent, converted)
    exports = [Export(quant, file, job.stamp(file, quant), wanted[quant]) for quant, file in quantized.items()]

    for export in exports:
        job.verify(export)
        publishing.describe_file(job, export)
    if config.export.lora:
        exports.append(job.lora())
        publishing.describe_file(job, exports[-1])
    _stop_on_failure(job, exports, merged, converted)

    for export in exports[: len(wanted)] if config.gate else ():
        run.result.extend(verdict := gating.gate(job, export), publishing.file_name(config, export.quant))
        if verdict.failures:
            run.note(StageResult(name="gate", quant=export.quant, status="failed", reason=verdict.failures[0].detail))
            raise CheckError(
                f"The gate stopped {export.quant}, so nothing was published.\n{verdict.failure_text()}\n"
                f"The file is at {export.stamped.path / MODEL}"
            )
    publishing.publish(job, exports, merged)


def _stop_on_failure(job: Exporting, exports: list[Export], merged: Artifact, converted: Artifact) -> None:
    failed = [export for export in exports if export.findings.failures]
    for export in failed:
        name, quant = ("lora", None) if export.quant == "LoRA" else ("verify", export.quant)
        job.run.note(StageResult(name=name, quant=quant, status="failed", reason=export.findings.failures[0].detail))
    if not failed:
        return
    if job.run.planning:
        raise CheckError(f"{failed[0].quant} has failed its checks, and would again.")
    stage = diagnosis.first_change(job, failed[0], merged, converted)
    lines = [f"{export.quant} failed its checks:\n{export.findings.failure_text()}" for export in failed]
    lines.append(f"The model first changed at the {stage} stage. Nothing was published, and the training is kept.")
    if stage == "quantize":
        lines.append("Choose a larger type, or raise verify.max_kl to accept the loss.")
    lines += [f"{each.quant} passed, and is at {each.stamped.path / MODEL}" for each in exports if each not in failed]
    raise CheckError("\n".join(lines))


def _refuse_conflicts(config: Config) -> None:
    """Settings that could only fail after training."""
    settings, rows = config.export, config.data.train or config.data.eval
    needing = [quant for quant in settings.quants if quant != AUTO and QUANTS[quant].needs_imatrix]
    if (needing or settings.imatrix) and not rows:
        raise InputError(
            f"{(needing or ['export.imatrix'])[0]} needs sample rows for its importance matrix. Set data.train."
        )
    if settings.max_size and AUTO not in settings.quants:
        raise InputError("export.max_size guides the choice of a type, so it needs export.quants: [auto].")
    grown = config.tokenizer.add_tokens or config.tokenizer.add_special_tokens
    if settings.lora and (grown or config.train.use_dora or config.train.modules_to_save):
        raise InputError(f"{NOT_PLAIN}. Set export.lora=false.")
    if blocker := next((path for path in (config.output, *config.output.parents) if path.is_file()), None):
        raise InputError(f"output is {config.output}, but {blocker} is a file. Name a folder.")
    origin.read_template(settings.chat_template, "export.chat_template")
    if config.gate:
        gating.metric(config)
