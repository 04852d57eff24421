"""Quantizes the 16-bit GGUF to one type with `llama-quantize`."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from tunecast import processes, progress
from tunecast.engine.run import Run
from tunecast.engine.stage import Facts, Keep, Made, Stage
from tunecast.engine.step import step
from tunecast.errors import StageError
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.toolchain import Runtime
from tunecast.stages.imatrix import IMATRIX
from tunecast.stages.values import MODEL, File
from tunecast.store.content import Content

_STEP = re.compile(r"\[\s*(\d+)/\s*(\d+)\]\s*(\S+)")
_MXFP4 = 39
_FALLBACK = re.compile(r"(\S+\.weight)\s.*not divisible.*falling back to\s+(\w+)", re.IGNORECASE)


class QuantizeFacts(Facts):
    bits_per_weight: float
    fallbacks: dict[str, str]


@dataclass(frozen=True)
class Wanted:
    quant: str
    imatrix: bool = False
    budget: float | None = None


@step("quantize", per_file=True)
def quantize(run: Run, wanted: Wanted, half: File, matrix: Made[Facts] | None) -> File:
    return quantized(run, wanted, half, matrix)


def quantized(run: Run, wanted: Wanted, half: File, matrix: Made[Facts] | None) -> File:
    weights = matrix.part(IMATRIX) if wanted.imatrix and matrix else None
    made = run.obtain(Quantize(half.content, half.quant, wanted.quant, weights, run.tools.runtime))
    told = made.facts.model_dump(include={"bits_per_weight", "fallbacks"})
    return half.then("quantize", made, wanted.quant, imatrix=wanted.imatrix, budget=wanted.budget, **told)


@dataclass(frozen=True)
class Quantize(Stage[QuantizeFacts]):
    kind = "quantize"
    keep = Keep.SCRATCH

    model: Content
    model_type: str
    quant: str
    imatrix: Content | None
    runtime: Runtime

    def run(self, out: Path, log: Path) -> QuantizeFacts:
        reached = [""]

        def show(line: str) -> None:
            if step := _STEP.match(line):
                reached[0] = step[3]
                progress.update(f"quantizing to {self.quant}", int(step[1]), int(step[2]), "tensor")

        lines = []
        if self.quant == self.model_type:
            shutil.copyfile(self.model.path, out / MODEL)
        else:
            options: list[object] = ["--imatrix", self.imatrix.path] if self.imatrix else []
            for tensor in headers.read(self.model.path).tensors:
                options += ["--tensor-type", f"^{re.escape(tensor.name)}$=mxfp4"] * (tensor.kind == _MXFP4)
            command = [self.runtime.program("llama-quantize"), *options, self.model.path, out / MODEL, self.quant]
            try:
                lines = processes.run("llama-quantize", command, log, on_line=show)
            except StageError as error:
                if "data validation failed" not in str(error):
                    raise
                raise StageError(
                    f"{reached[0]} has a value too large for {self.quant}, whose 16-bit floats end at 65,504. "
                    "Choose BF16 in its place in export.quants."
                ) from error
        header = headers.read(out / MODEL)
        if self.imatrix:
            # The program records where the matrix was, and a path is no part of the model.
            headers.write(header.changed({"quantize.imatrix.file": self.imatrix.path.name}), out / "clean")
            (out / "clean").replace(out / MODEL)
        bits = 8 * sum(tensor.size for tensor in header.tensors) / sum(tensor.count for tensor in header.tensors)
        fallbacks = {found[1]: found[2].upper() for found in map(_FALLBACK.search, lines) if found}
        return QuantizeFacts(bits_per_weight=round(bits, 3), fallbacks=fallbacks)
