"""Results as text for a terminal."""

import re
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence

from tunecast import progress
from tunecast.outcome import Answers, Figures, Outcome, Rows
from tunecast.report import verdict

MODEL_NAMES = {
    "original": "original",
    "base": "base, adapter off",
    "trained": "as trained",
    "merged": "merged onto original",
}
LEGEND = (
    "Loss is on the held-out answers. KL is how far a model's probabilities are from the trained model's, and general "
    "KL from the original's on prompts outside the task. Lower is better, and a KL of 0 means equal."
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Rows and model output must not steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]))]
    return "\n".join(
        "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


def figure_rows(result: Outcome) -> list[list[str]]:
    """A column that no model has a figure for is left out."""
    named: list[tuple[list[str], Figures]] = [
        ([MODEL_NAMES[name], "", ""], each) for name, each in result.models.items()
    ]
    for file in result.files:
        name = file.path.name if file.path.name != "model.gguf" else file.quant
        bits = f"{file.bits_per_weight:.2f}" if file.bits_per_weight else ""
        named.append(([name, progress.size(file.bytes), bits], file))
    metrics = [name for name in {name: 0 for _, each in named for name in each.metrics} if name != "loss"]
    rows = [
        [
            "Model",
            "Size",
            "Bits/weight",
            *(verdict.title(name) for name in metrics),
            "Loss",
            "KL",
            "Same top token",
            "General KL",
        ]
    ]
    for cells, each in named:
        cells += [verdict.value(name, each.metrics[name]) if name in each.metrics else "-" for name in metrics]
        forms = ((each.loss, ".3f"), (each.kl, ".4f"), (each.top1, ".1%"), (each.general_kl, ".3f"))
        rows.append(cells + ["-" if value is None else format(value, form) for value, form in forms])
    filled = [at for at in range(len(rows[0])) if any(row[at].strip("-") for row in rows[1:])]
    return [[row[at] for at in filled] for row in rows]


def verdict_lines(result: Outcome) -> str:
    width = min(120, shutil.get_terminal_size().columns) if sys.stdout.isatty() else 10**6
    lines = []
    for each in verdict.statements(result):
        lines += textwrap.wrap(each.text, width, subsequent_indent="  ")
        for advice in each.advice:
            lines += textwrap.wrap(advice, width, initial_indent="  - ", subsequent_indent="    ")
    return "\n".join(lines)


def by_interest(answers: Sequence[Answers]) -> list[Answers]:
    """First the rows where a file and the trained model disagree, then those that tuning changed or gets wrong."""

    def dullness(row: Answers) -> tuple[bool, bool, bool]:
        trained = row.answers["trained"].strip()
        return (
            not disagree(row),
            row.answers.get("original", trained).strip() == trained,
            trained == (row.expected or "").strip(),
        )

    return sorted((row for row in answers if "trained" in row.answers), key=dullness)


def disagree(row: Answers) -> bool:
    return len({answer.strip() for name, answer in row.answers.items() if name not in ("original", "base")}) > 1


def stages(result: Outcome) -> str:
    rows = [
        [each.label, each.status, f"{each.seconds:.1f} s" if each.seconds else "", each.reason[:100]]
        for each in result.stages
    ]
    return table([["Stage", "Status", "Time", "Reason"], *rows])


def checks(result: Outcome) -> str:
    rows = [
        ["ok" if check.passed else "FAILED", check.name, check.detail if check.passed else ""]
        for check in result.checks
    ]
    return table(rows + [["not run", each.name, each.detail] for each in result.not_run])


def example(row: Answers) -> str:
    said = {"Prompt": row.prompt, "expected": row.expected}
    said |= {MODEL_NAMES.get(name, name): row.answers[name] for name in in_order(row)}
    return table([[name, " ".join(text.split())[:100]] for name, text in said.items() if text is not None])


def in_order(row: Answers) -> list[str]:
    """The base that training saw is shown only where the original is not."""
    first = "original" if "original" in row.answers else "base"
    others = [name for name in row.answers if name not in ("original", "base")]
    return [first, *others] if first in row.answers else others


def summary(result: Outcome) -> str:
    parts = [verdict_lines(result)]
    if result.models or any(file.kl is not None for file in result.files):
        parts.append(table(figure_rows(result)) + (f"\n{LEGEND}" if result.stages else ""))
        parts += map(example, by_interest(result.answers)[:1] if result.stages else result.answers[:3])
    parts += [table([[name.capitalize(), said] for name, said in result.estimate.items()])] if result.estimate else []
    parts += [stages(result) if result.stages else checks(result)] if result.stages or result.checks else []
    notes = [f"Warning: {warning}" for warning in result.warnings]
    notes += [f"Not run: {each.name} on {each.file}: {each.detail}." for each in result.not_run if result.stages]
    notes += [
        f"{file.quant}: {len(file.fallbacks)} tensors fell back to other types."
        for file in result.files
        if file.fallbacks
    ]
    parts.append("\n".join(notes))
    if result.ok and result.output:
        parts.append(f"The files are in {result.output}")
    if result.report:
        parts.append(f"Report: {result.report}")
    return printable("\n\n".join(filter(None, parts)))


def histogram(lengths: dict[int, int], bins: int = 8) -> list[tuple[str, int]]:
    low, width = min(lengths), (max(lengths) - min(lengths)) // bins + 1
    starts = range(low, max(lengths) + 1, width)
    return [
        (f"{start}-{start + width - 1}", sum(n for size, n in lengths.items() if 0 <= size - start < width))
        for start in starts
    ]


def preview(result: Rows) -> str:
    parts: list[str] = []
    for sample in result.samples:
        text = sample.text
        for start, end in reversed(sample.spans):
            text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
        if sample.judged == "rejected":
            parts[-1] += f"\n── rejected in its place:\n⟦{sample.trained[-1]}⟧"
            continue
        phase, held_out = f"phase {sample.phase}" if sample.phase else "", "held out" if sample.held_out else ""
        notes = list(filter(None, [phase, f"{len(sample.ids)} tokens", held_out, sample.judged]))
        parts.append(f"── {sample.file} line {sample.row}, {', '.join(notes)}\n{text}")
    bars = histogram(result.lengths)
    most = max(count for _, count in bars)
    drawn = [[label, f"{count:,}", "█" * -(-40 * count // most)] for label, count in bars]
    parts.append(f"Text in ⟦ ⟧ is trained. {result.rows:,} usable rows; {result.held_out:,} held out.")
    parts.append(table([["Tokens", "Samples", ""], *drawn]))
    notes = [f"Left out: {each.reason}" for each in result.dropped]
    notes += [f"Warning: {warning.splitlines()[0].rstrip(':')}" for warning in result.warnings]
    return printable("\n\n".join(filter(None, [*parts, "\n".join(notes)])))


def comparison_rows(results: Mapping[str, Outcome]) -> list[list[str]]:
    trained = {name: result.models.get("trained", Figures()) for name, result in results.items()}
    metrics = [name for name in {name: 0 for each in trained.values() for name in each.metrics} if name != "loss"]
    rows = [["Run", "Tuning", "Held-out loss", *map(verdict.title, metrics)]]
    for name, each in trained.items():
        scored = [verdict.value(metric, each.metrics[metric]) if metric in each.metrics else "-" for metric in metrics]
        rows.append([name, results[name].tuning, "-" if each.loss is None else f"{each.loss:.4f}", *scored])
    return rows
