"""Compares the runtime's token ids with the tokenizer's own, and shrinks a difference to its smallest text."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from tunecast.llamacpp.server import Refused, Server
from tunecast.outcome import Findings
from tunecast.tokenizer import probes
from tunecast.tokenizer.chat import Chat

Ids = Mapping[str, Sequence[int]]


def plain_probes(chat: Chat) -> list[str]:
    """For SentencePiece they follow a word of their own, since the start of a text is a matter apart."""
    return probes.plain() if chat.byte_level else [f"x {text}" for text in probes.plain()]


def unusual_probes(chat: Chat) -> list[str]:
    added = [token["content"] for token in chat.added.values() if token["content"].strip("\0")]
    return probes.unusual(added) + ([] if chat.byte_level else ["Hello world"])


def probe_ids(chat: Chat) -> dict[str, list[int]]:
    texts = [*plain_probes(chat), *unusual_probes(chat)]
    return dict(zip(texts, chat.encode_all(texts), strict=True))


def _runtime_ids(server: Server, text: str) -> list[int] | None:
    try:
        return server.tokenize(text)
    except Refused:
        server.ask("/health")
        return None


def differing(server: Server, texts: Iterable[str], expected: Ids, skip: int = 0) -> list[str]:
    return [text for text in texts if (_runtime_ids(server, text) or [])[skip:] != list(expected[text][skip:])]


def differing_plain(server: Server, chat: Chat, expected: Ids) -> list[str]:
    # What a vocabulary cannot spell says nothing of the pre-tokenizer.
    unknown = chat.definition.ids.get(chat.definition.graph["model"]["unk_token"])
    texts = [text for text in plain_probes(chat) if text in expected and unknown not in expected[text]]
    return differing(server, texts, expected, skip=not chat.byte_level)


def shrink(text: str, differs: Callable[[str], bool]) -> str:
    """Cut ever smaller pieces out of `text` for as long as it still differs."""
    size = max(1, len(text) // 2)
    while True:
        start, before = 0, text
        while start < len(text):
            shorter = text[:start] + text[start + size :]
            if shorter and differs(shorter):
                text = shorter
            else:
                start += size
        if size == 1 and text == before:
            return text
        size = max(1, size // 2)


def explain(server: Server, chat: Chat, text: str, opening: str = "") -> str:
    """`opening` is kept in front of the text, and its one token is not compared."""

    def differs(rest: str) -> bool:
        whole = opening + rest
        return bool(differing(server, [whole], {whole: chat.encode(whole)}, skip=bool(opening)))

    small = opening + shrink(text.removeprefix(opening), differs)

    def shown(ids: Sequence[int] | None) -> str:
        return f"{list(ids)} {[chat.decode([each]) for each in ids]}" if ids is not None else "an error"

    return (
        f"{small!r} is {shown(chat.encode(small))} in the tokenizer, "
        f"but {shown(_runtime_ids(server, small))} in llama.cpp"
    )


def explain_plain(server: Server, chat: Chat, text: str) -> str:
    return explain(server, chat, text, "" if chat.byte_level else "x ")


def check_probes(server: Server, chat: Chat, expected: Ids, advice: str) -> Findings:
    findings = Findings()
    wrong = differing_plain(server, chat, expected)
    problem = (
        wrong and f"{len(wrong)} ordinary texts are split wrongly: {explain_plain(server, chat, wrong[0])}. {advice}"
    )
    odd = [] if wrong else differing(server, expected.keys() - set(plain_probes(chat)), expected)
    unequal = set(differing(server, expected, expected))
    findings.add(
        "token ids", problem or None, f"equal on {len(expected) - len(unequal)} of {len(expected)} probe texts"
    )
    if odd:
        example = explain(server, chat, min(odd))
        findings.warn(
            f"llama.cpp splits {len(odd)} unusual probe text(s) in its own way, which no export can mend: {example}."
        )
    printed = {token: piece for text in expected.keys() - unequal for token, piece in server.pieces(text)}
    misprinted = [
        f"token {token} prints as {piece!r}, not {chat.piece(token)!r}. {advice}"
        for token, piece in printed.items()
        if piece != chat.piece(token) and token in chat.definition.tokens
    ]
    findings.add("decoding", next(iter(misprinted), None), f"{len(printed)} tokens print as their own bytes")
    return findings


def check_rows(
    server: Server, chat: Chat, rows: Sequence[tuple[str, Sequence[int]]], what: str, accept: bool
) -> Findings:
    findings, expected = Findings(), dict(rows)
    wrong = set(differing(server, expected, expected))
    if not wrong:
        findings.add("row ids", None, f"equal on {len(rows):,} {what}")
        return findings
    problem = f"llama.cpp splits {sum(text in wrong for text, _ in rows):,} of {len(rows):,} {what} differently: "
    problem += explain(server, chat, min(sorted(wrong), key=len))
    if accept:
        findings.warn(f"Accepted by verify.accept_token_differences: {problem}.")
    else:
        advice = "No export can mend this. Change that text, or set verify.accept_token_differences=true."
        findings.add("row ids", f"{problem}. {advice}", "")
    return findings
