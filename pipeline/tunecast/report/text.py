"""Results as text for a terminal."""

import re
from collections.abc import Sequence

from tunecast import progress
from tunecast.outcome import Figures, Outcome, Rows

MODEL_NAMES = {"base": "untuned base", "trained": "as trained", "merged": "merged onto original"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Rows and model output must not steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]))]
    return "\n".join(
        "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


def figure_cells(figures: Figures) -> list[str]:
    forms = ((figures.kl, ".4f"), (figures.top1, ".1%"), (figures.exact_match, ".1%"))
    return ["-" if value is None else format(value, form) for value, form in forms]


def figure_rows(result: Outcome) -> list[list[str]]:
    rows = [["Model", "Size", "Bits/weight", "KL", "Same top token", "Exact match"]]
    rows += [[MODEL_NAMES[name], "", "", *figure_cells(figures)] for name, figures in result.models.items()]
    for file in result.files:
        name = file.path.name if file.path.name != "model.gguf" else file.quant
        bits = f"{file.bits_per_weight:.2f}" if file.bits_per_weight else ""
        rows.append([name, progress.size(file.bytes), bits, *figure_cells(file)])
    return rows


def stages(result: Outcome) -> str:
    rows = [
        [each.label, each.status, f"{each.seconds:.1f} s" * bool(each.seconds), each.reason[:100]]
        for each in result.stages
    ]
    return table([["Stage", "Status", "Time", "Reason"], *rows])


def checks(result: Outcome) -> str:
    rows = [
        ["ok" if check.passed else "FAILED", check.name, check.detail if check.passed else ""]
        for check in result.checks
    ]
    return table(rows + [["not run", each.name, each.detail] for each in result.not_run])


def example(result: Outcome) -> list[str]:
    """One held-out row, with what the base and the last file say to it."""
    quant = result.whole_files[0].quant
    row = next((each for each in result.answers if {"base", quant} <= each.answers.keys()), None)
    if row is None:
        return []
    said = {"Prompt": row.prompt, "untuned base": row.answers["base"], quant: row.answers[quant]}
    return [table([[name, " ".join(text.split())[:100]] for name, text in said.items()])]


def summary(result: Outcome) -> str:
    parts = [stages(result) if result.stages else checks(result)] if result.stages or result.checks else []
    if any(file.kl is not None for file in result.files):
        parts += [table(figure_rows(result)), *example(result)]
    notes = [f"Warning: {warning}" for warning in result.warnings]
    notes += [f"Not run: {each.name} on {each.file}: {each.detail}." for each in result.not_run if result.stages]
    notes += [
        f"{file.quant}: {len(file.fallbacks)} tensors fell back to other types."
        for file in result.files
        if file.fallbacks
    ]
    parts += ["\n".join(notes)] * bool(notes)
    if result.ok and result.output:
        parts.append(f"All {len(result.checks)} checks passed. The files are in {result.output}")
    return printable("\n\n".join(parts + [f"Report: {result.report}"] * bool(result.report)))


def histogram(lengths: dict[int, int], bins: int = 8) -> list[tuple[str, int]]:
    low, width = min(lengths), (max(lengths) - min(lengths)) // bins + 1
    starts = range(low, max(lengths) + 1, width)
    return [
        (f"{start}-{start + width - 1}", sum(n for size, n in lengths.items() if 0 <= size - start < width))
        for start in starts
    ]


def preview(result: Rows) -> str:
    parts = []
    for sample in result.samples:
        text = sample.text
        for start, end in reversed(sample.spans):
            text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
        parts.append(
            f"── {sample.file} line {sample.row}, {len(sample.ids)} tokens{', held out' * sample.held_out}\n{text}"
        )
    bars = histogram(result.lengths)
    most = max(count for _, count in bars)
    drawn = [[label, f"{count:,}", "█" * -(-40 * count // most)] for label, count in bars]
    parts.append(f"Text in ⟦ ⟧ is trained. {result.rows:,} usable rows; {result.held_out:,} held out.")
    parts.append(table([["Tokens", "Samples", ""], *drawn]))
    notes = [f"Left out: {each.reason}" for each in result.dropped]
    notes += [f"Warning: {warning.splitlines()[0].rstrip(':')}" for warning in result.warnings]
    return printable("\n\n".join(parts + ["\n".join(notes)] * bool(notes)))
