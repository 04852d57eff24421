"""Compares a GGUF's header with its source: the vocabulary with the tokenizer, and RoPE with the model's config."""

import math
from pathlib import Path
from typing import Any

from tunecast.llamacpp import vocabulary as fields
from tunecast.llamacpp.header import Field, Header
from tunecast.model.base import text_config
from tunecast.outcome import Findings
from tunecast.tokenizer import spm
from tunecast.tokenizer.chat import Chat

TYPE_NAMES = {1: "normal", 2: "unknown", 3: "control", 4: "user-defined", 5: "unused", 6: "byte"}


def read_with_gguf_package(path: Path, header: Header) -> Header:
    """`header` with the tokenizer fields as llama.cpp's own Python reader sees them, so ours is not its own judge."""
    import gguf

    found = {key: each for key, each in gguf.GGUFReader(path).fields.items() if key.startswith("tokenizer.")}
    read = {key: Field(int(each.types[0]), each.contents()) for key, each in found.items()}
    return header.changed(dict(read), without=("tokenizer.",))


def differing_tokens(header: Header, chat: Chat) -> list[int]:
    theirs = header.get(fields.TOKENS, [])
    ours, _ = fields.token_table(chat, max(len(theirs), chat.definition.size))
    tokens = chat.definition.tokens
    return [at for at in sorted(tokens) if at >= len(theirs) or theirs[at] not in (ours[at], tokens[at])]


def check_vocabulary(header: Header, chat: Chat, advice: str) -> Findings:
    findings, definition = Findings(), chat.definition
    tokens, merges = header.get(fields.TOKENS, []), header.get(fields.MERGES, [])
    problem = _tokens(header, chat) or _merges(header, chat) or _types(header, chat) or _special_ids(header, chat)
    if definition.template and not header.get(fields.TEMPLATE):
        problem = problem or "the chat template is missing"
    whole = f"{len(tokens):,} tokens and {len(merges):,} merges equal the source, with their types and special ids"
    findings.add("vocabulary", problem and f"{problem}. {advice}", whole)
    return findings


def _tokens(header: Header, chat: Chat) -> str | None:
    theirs = header.get(fields.TOKENS, [])
    if len(theirs) < chat.definition.size:
        return f"it has {len(theirs):,} tokens, and the tokenizer has {chat.definition.size:,}"
    if wrong := differing_tokens(header, chat):
        return (
            f"{len(wrong):,} tokens differ: {wrong[0]} is {theirs[wrong[0]]!r}, "
            f"not {chat.definition.tokens[wrong[0]]!r}"
        )
    return None


def _merges(header: Header, chat: Chat) -> str | None:
    ours, theirs = chat.definition.graph["model"]["merges"], header.get(fields.MERGES, [])
    if header.get(fields.MODEL) == "llama" and not chat.byte_level:
        return None
    if header.get(fields.MODEL) == "llama":
        return "it is marked as SentencePiece, and the tokenizer is byte-level BPE"
    if len(theirs) != len(ours):
        return f"it has {len(theirs):,} merges, and the tokenizer has {len(ours):,}"
    return None if theirs == ours else "its merges differ from the tokenizer's"


def _types(header: Header, chat: Chat) -> str | None:
    texts, theirs = header.get(fields.TOKENS), header.get(fields.TYPES, [])
    if len(theirs) != len(texts):
        return f"it has {len(theirs):,} token types for {len(texts):,} tokens"
    _, ours = fields.token_table(chat, len(texts))
    for at, text in chat.definition.tokens.items():
        # Converters differ, harmlessly, on whether a marker in angle brackets is control or user-defined.
        marker = text.startswith(("<", "[")) and ours[at] in (spm.USER_DEFINED, spm.UNKNOWN)
        shown = ours[at] == spm.CONTROL and header.get(fields.MODEL) == "gemma4"
        allowed = {ours[at], spm.CONTROL if marker else None, spm.USER_DEFINED if shown else None}
        allowed |= {spm.UNKNOWN} if at == chat.definition.role_id("unk_token") else set()
        if theirs[at] not in allowed and ours[at] != spm.UNUSED:
            return (
                f"token {at}, {text!r}, has the type {TYPE_NAMES.get(theirs[at])}, and should be {TYPE_NAMES[ours[at]]}"
            )
    return None


def _special_ids(header: Header, chat: Chat) -> str | None:
    tokens = header.get(fields.TOKENS)
    for role, key in (("eos_token", fields.EOS), ("bos_token", fields.BOS)):
        ours, theirs = chat.definition.role_id(role), header.get(key)
        if ours is not None and theirs != ours:
            shown = f"{theirs}, {tokens[theirs]!r}" if theirs in range(len(tokens)) else theirs
            return (
                f"its {role[:3].upper()} token is {shown}, and the tokenizer's is {ours}, "
                f"{chat.definition.roles[role]!r}"
            )
    return None


def check_rope(header: Header, config: dict[str, Any]) -> Findings:
    """`config` is in the pinned form."""
    findings, text = Findings(), text_config(config)
    text = text.get("rope_parameters", {}).get("full_attention", {}) | text
    if not text.get("rope_theta"):
        return findings
    base, scaling = header.of_architecture("rope.freq_base") or 10000.0, text.get("rope_scaling") or {}
    kind = scaling.get("rope_type") or scaling.get("type")
    problem = None
    if not math.isclose(base, text["rope_theta"], rel_tol=1e-5):
        problem = f"the RoPE base is {base:g}, and the model's config says {text['rope_theta']:g}"
    elif kind in ("linear", "yarn"):
        stored = header.of_architecture("rope.scaling.type"), header.of_architecture("rope.scaling.factor") or 0
        if stored[0] != kind or not math.isclose(stored[1], scaling["factor"], rel_tol=1e-5):
            problem = f"RoPE scaling is {stored}, and the model's config says {kind} by {scaling['factor']}"
    elif (
        kind in ("llama3", "longrope") and header.tensors and not any("rope_f" in each.name for each in header.tensors)
    ):
        problem = f"the tensor with the {kind} RoPE factors is missing"
    stated = f"base {base:g}, {kind or 'no'} scaling, as in the config"
    findings.add("rope", problem and f"{problem}. Convert the model again.", stated)
    return findings
