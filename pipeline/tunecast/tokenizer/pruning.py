"""A tokenizer with only the tokens that some rows need. Those rows split as before, and any text still encodes."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator

from tunecast.tokenizer import graph as graphs
from tunecast.tokenizer import spm
from tunecast.tokenizer.definition import Definition


def needed(whole: Definition, used: Iterable[int], template: str) -> list[int]:
    """In their old order: the used tokens, those that they are merged from, every byte, and the special ones."""
    model = whole.graph["model"]
    ranks = {tuple(merge.split(" ")): rank for rank, merge in reversed(list(enumerate(model["merges"])))}
    texts = {whole.tokens[token] for token in used if token in whole.tokens}
    texts |= {each["content"] for each in whole.added if each["special"] or each["content"] in template}
    texts |= {*whole.roles.values(), model["unk_token"], graphs.SPACE}
    # Where there are no bytes to fall back on, every character stays.
    every_character = whole.byte_level or not model["byte_fallback"]
    texts |= {text for text in model["vocab"] if len(text) == 1 and (every_character or text.isascii())}
    texts |= set(filter(spm.BYTE_TOKEN.fullmatch, model["vocab"]))
    added = {each["content"] for each in whole.added}
    merged = [text for text in texts if text and text not in added and not spm.BYTE_TOKEN.fullmatch(text)]
    texts |= {part for text in merged for part in _steps(text, ranks)}
    return sorted(whole.ids[text] for text in texts if text in whole.ids)


def _steps(text: str, ranks: dict[tuple[str, ...], int]) -> Iterator[str]:
    """What BPE makes on its way from the characters to this token. No merge crosses a final token's ends."""
    parts = list(text)
    yield from parts
    while len(parts) > 1:
        rank, at = min((ranks.get(tuple(parts[at : at + 2]), math.inf), at) for at in range(len(parts) - 1))
        if rank == math.inf:
            return
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        yield parts[at]


def keeping(whole: Definition, kept: list[int]) -> Definition:
    new = {old: at for at, old in enumerate(kept)}
    graph, model = copy.copy(whole.graph), whole.graph["model"]
    vocab = {text: new[old] for text, old in model["vocab"].items() if old in new}
    merges = [
        merge for merge in model["merges"] if all(map(vocab.__contains__, (*merge.split(" "), merge.replace(" ", ""))))
    ]
    graph["model"] = model | {"vocab": vocab, "merges": merges}
    graph["added_tokens"] = [each | {"id": new[each["id"]]} for each in whole.added if each["id"] in new]
    before, after = ([new[token] for token in side] for side in graphs.wrapping_ids(whole.graph) or ([], []))
    graph["post_processor"] = graphs.post_processor(before, after, {at: whole.tokens[old] for old, at in new.items()})
    pruned = dataclasses.replace(whole, graph=graph, notes=[])
    if whole.sentencepiece:
        pieces = spm.parse(whole.sentencepiece)
        left = [copy.copy(piece) for old, piece in enumerate(pieces.pieces) if old in new]
        del pieces.pieces[:]
        pieces.pieces.extend(left)
        for role in ("unk_id", "bos_id", "eos_id", "pad_id"):
            setattr(pieces.trainer_spec, role, new.get(getattr(pieces.trainer_spec, role), -1))
        pruned.sentencepiece = pieces.SerializeToString(deterministic=True)
    return pruned
