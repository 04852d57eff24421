"""Checks that llama.cpp gives the model an image as training did."""

from collections.abc import Sequence

from tunecast.checks import readings, scores
from tunecast.checks.record import ReferenceRow
from tunecast.llamacpp import eyes
from tunecast.llamacpp.server import Server
from tunecast.outcome import Findings
from tunecast.vision.album import encoded
from tunecast.vision.sight import Sight, has_images

ROWS = 4
RESIZING_KL = 0.05


def check(server: Server, sight: Sight | None, rows: Sequence[ReferenceRow], raws: Sequence[readings.Raw]) -> Findings:
    findings = Findings()
    seen = [(row, raw) for row, raw in zip(rows, raws, strict=True) if has_images(row.example.prompt_ids)][:ROWS]
    if not (sight and seen):
        findings.add("sight", _blindness(server), "the projector loads, and what the model says depends on the image")
        findings.skip("image tokens", "no held-out row has an image, so none is compared with PyTorch")
        return findings
    counts = [(len(row.example.prompt_ids), raw.prompt_tokens) for row, raw in seen]
    wrong = (
        f"a prompt of {ours} tokens in training has {theirs} in llama.cpp" for ours, theirs in counts if ours != theirs
    )
    findings.add("image tokens", next(wrong, None), "images take as many tokens as in training")

    server.resizes = True
    drift: list[float] = []
    for row, raw in seen:
        own = readings.along(server, row.example.prompt_ids, row.example.answer_ids[: len(row.top_ids)])
        drift += map(scores.divergence, *(each.at(row.top_ids).log_probabilities for each in (raw, own)))
    server.resizes = False
    if (kl := sum(drift) / len(drift)) > RESIZING_KL:
        findings.warn(
            f"llama.cpp resizes images otherwise than training did, which moves the model by a KL of {kl:.2f} on "
            f"{len(seen)} rows. `tunecast chat` and `eval` resize them first. Do so in your own program too."
        )
    return findings


def _blindness(server: Server) -> str | None:
    """The pictures are narrow, since a tower's work grows with the tiles."""
    from PIL import Image

    said = []
    for colour in ("red", "blue"):
        prompt = {
            "prompt_string": f"{eyes.MARKER}It is",
            "multimodal_data": [encoded(Image.new("RGB", (256, 32), colour))],
        }
        reply = server.complete([], 1, prompt=prompt, grammar=server.forcing([]), n_probs=5)
        said.append(reply["completion_probabilities"][0]["top_logprobs"])
    return "the model says the same of a red image as of a blue one" if said[0] == said[1] else None
