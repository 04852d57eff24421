"""`report.html` and `report.json`, and the same views for a notebook. Every value is escaped on its way in."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from tunecast import progress
from tunecast.outcome import Answers, Outcome, Rows
from tunecast.report import plots, text

ANSWERS_SHOWN = 8


class Html(str):
    def _repr_html_(self) -> str:
        return str(self)


@functools.cache
def _views() -> Any:
    loader = jinja2.PackageLoader("tunecast.report", ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters |= {"size": progress.size, "printable": text.printable}
    pages.globals |= {"plots": plots, "text": text}
    return pages.get_template("views.html.jinja").module


def write(result: Outcome, folder: Path) -> Path:
    (folder / "report.json").write_text(
        result.model_dump_json(indent=1, exclude={"output", "report"}), encoding="utf-8"
    )
    (folder / "report.html").write_text(str(_views().document(result, fragment(result))), encoding="utf-8")
    return folder / "report.html"


def fragment(result: Outcome) -> str:
    points = [(file.quant, file.bytes / 1e6, file.kl, True) for file in result.whole_files if file.kl is not None]
    published = {(file.quant, file.imatrix) for file in result.files}
    for each in result.candidates:
        if (each.quant, each.imatrix) not in published:
            points.append((each.quant + " + imatrix" * each.imatrix, each.bytes / 1e6, each.kl or 0, False))
    answered = sorted((row for row in result.answers if "trained" in row.answers), key=_dullness)
    return _views().report(result, points, answered[:ANSWERS_SHOWN], sum(not _dullness(row)[0] for row in answered))


def _dullness(row: Answers) -> tuple[bool, bool, bool]:
    """First the rows where a file and the trained model disagree, then those that show the base too."""
    tuned = {answer.strip() for name, answer in row.answers.items() if name != "base"}
    return (
        len(tuned) == 1,
        "base" not in row.answers,
        row.answers["trained"].strip() == (row.expected or "").strip(),
    )


def preview(result: Rows) -> str:
    return str(_views().preview(result))


def comparison(results: Mapping[str, Outcome]) -> Html:
    curves = [
        plots.curves({name: getattr(result, kind) for name, result in results.items()})
        for kind in ("loss", "eval_loss")
    ]
    return Html(_views().comparison(results, curves))
