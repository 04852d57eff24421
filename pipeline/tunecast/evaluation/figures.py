"""How far a model is from a reference, in KL and in the share of an adapter's effect. docs/checks.md has the method."""

import math
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from tunecast.evaluation.answers import Logprobs
from tunecast.evaluation.reference import ReferenceRow
from tunecast.outcome import Figures, Findings

Z_95 = 1.96
SMALLEST_REST = 1e-6
LEAST_EFFECT = 1e-4
"""The mean squared shift in log-probability below which an adapter's effect is lost in rounding."""
MOST_SHIFT = 8.0


class RowScore(BaseModel):
    """Sums over one row's positions."""

    positions: int
    kl: float
    same_top: int
    loss: float
    exact: bool | None = None
    text: str | None = None
    along: float = 0
    """The model's shift from the base, multiplied by the adapter's."""
    effect: float = 0
    """The adapter's shift, squared."""
    distance: float = 0
    """The model's shift from the tuned one, squared."""


def divergence(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """KL over the top tokens, with all other tokens as one more outcome, so that it is never negative."""
    top = sum(math.exp(p) * (p - q) for p, q in zip(ours, theirs, strict=True))
    rest, their_rest = (max(1 - sum(map(math.exp, side)), SMALLEST_REST) for side in (ours, theirs))
    return max(0.0, top + rest * math.log(rest / their_rest))


def row_score(row: ReferenceRow, other: Logprobs, text: str | None = None, exact: bool | None = None) -> RowScore:
    """`other` is at the row's top tokens."""
    trained = row.trained.log_probabilities
    found = RowScore(
        positions=len(trained),
        kl=sum(map(divergence, trained, other.log_probabilities)),
        same_top=sum(ours == theirs for ours, theirs in zip(row.trained.top, other.top, strict=True)),
        loss=-sum(other.answer),
        exact=exact,
        text=text,
    )
    for ours, base, theirs in zip(trained, row.base.log_probabilities, other.log_probabilities, strict=True):
        mass = sum(map(math.exp, ours))
        for p, b, q in zip(ours, base, theirs, strict=True):
            # Past this, the runtime's list of likely tokens no longer says how unlikely a token is.
            b, q = max(b, p - MOST_SHIFT), max(q, p - MOST_SHIFT)
            found.along += math.exp(p) / mass * (p - b) * (q - b)
            found.effect += math.exp(p) / mass * (p - b) ** 2
            found.distance += math.exp(p) / mass * (p - q) ** 2
    return found


def _ratio(tops: Sequence[float], bottoms: Sequence[float]) -> tuple[float, float]:
    """A ratio of sums with its standard error. Rows are the samples, as the tokens of one row are not independent."""
    value, count = sum(tops) / sum(bottoms), len(tops)
    spread = sum((top - value * bottom) ** 2 for top, bottom in zip(tops, bottoms, strict=True))
    return value, math.sqrt(spread * count / (count - 1)) / sum(bottoms) if count > 1 else math.inf


def exact_match(exact: Sequence[bool | None]) -> dict[str, Any]:
    """The share of right answers with Wilson's interval, as fields of `Figures`."""
    hits, count = exact.count(True), len(exact) - exact.count(None)
    if not count:
        return {}
    middle = (hits + Z_95**2 / 2) / (count + Z_95**2)
    half = Z_95 * math.sqrt(hits * (count - hits) / count + Z_95**2 / 4) / (count + Z_95**2)
    return {"exact_match": hits / count, "exact_match_interval": (max(0.0, middle - half), min(1.0, middle + half))}


def figures(rows: Sequence[RowScore]) -> Figures:
    positions = [row.positions for row in rows]
    kl, error = _ratio([row.kl for row in rows], positions)
    return Figures(
        kl=kl,
        kl_interval=(max(0.0, kl - Z_95 * error), kl + Z_95 * error) if len(rows) > 1 else None,
        top1=sum(row.same_top for row in rows) / sum(positions),
        loss=sum(row.loss for row in rows) / sum(positions),
        rows=len(rows),
        **exact_match([row.exact for row in rows]),
    )


def check_probabilities(rows: Sequence[RowScore], max_kl: float, against: str) -> Findings:
    findings, measured = Findings(), figures(rows)
    assert measured.kl is not None
    stated = (
        f"KL {measured.kl:.4f} from {against} (limit {max_kl:g}), same top token {measured.top1:.1%}, {len(rows)} rows"
    )
    findings.add("probabilities", stated if not measured.kl <= max_kl else None, stated)
    check_effect(findings, rows, "adapter", "the adapter", "the base")
    return findings


def check_effect(findings: Findings, rows: Sequence[RowScore], name: str, what: str, without: str) -> None:
    if not rows:
        findings.skip(name, "verify.reference_minutes ran out before any row was scored")
        return
    if sum(row.effect for row in rows) < LEAST_EFFECT * sum(row.positions for row in rows):
        findings.skip(name, f"{what} changes the model too little to tell the two apart")
        return
    # 1 for the tuned model, 0 for the base, 2 for an adapter applied twice. Rounding noise has no such direction.
    share, error = _ratio([row.along for row in rows], [row.effect for row in rows])
    stated = f"it carries {share:.0%} of {what}'s effect on {without}"
    explained = (share - 1) ** 2 * sum(row.effect for row in rows) > 0.5 * sum(row.distance for row in rows)
    if abs(share - 1) <= 0.5:
        findings.add(name, None, stated)
    elif abs(share - 1) > 3 * error and explained:
        findings.add(name, f"{stated}, so it is {'more like ' + without if share < 1 else 'over-scaled'}", "")
    else:
        findings.skip(name, f"{what}'s effect is smaller than this file's rounding")
