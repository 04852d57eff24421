"""When a file fails, walks back along the chain to the first stage at which the model changed."""

import dataclasses

from tunecast.job.exporting import Export, Exporting
from tunecast.stages.verify import Measured, VerifyMerged
from tunecast.store.artifacts import Artifact

BEHAVIOUR = {"probabilities", "adapter", "generation", "runs"}


def first_change(job: Exporting, failed: Export, merged: Artifact, converted: Artifact) -> str:
    half = converted.facts["type"]

    def failures(file: Artifact, quant: str) -> set[str]:
        stage = dataclasses.replace(job.verify_stage(file, quant), own_template=False)
        measured = Measured.load(job.run.step(stage, "diagnose").path)
        return {check.name for check in measured.verdict(job.limit(quant), job.against).failures}

    if failed.quant == "LoRA":
        return "lora"
    if not (at_convert := failures(converted, half)):
        by_weights = {check.name for check in failed.findings.failures} <= BEHAVIOUR
        return (
            "quantize" if (by_weights and failed.quant != half) or failures(failed.quantized, failed.quant) else "stamp"
        )
    if not at_convert & BEHAVIOUR:
        return "convert"
    stage = VerifyMerged(merged.part(), job.trained.rows, job.standard(job.moved), job.config.trust_remote_code)
    verdict = Measured.load(job.run.step(stage, "diagnose").path).verdict(job.limit(half), job.against)
    return "merge" if verdict.failures else "convert"
