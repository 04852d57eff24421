"""Checks a GGUF from any source: from the file and the runtime alone, or against a model's tokenizer too."""

from pathlib import Path

from tunecast.checks import metadata, prompts, soundness, token_ids
from tunecast.errors import InputError
from tunecast.llamacpp import vocabulary as fields
from tunecast.llamacpp.header import Header
from tunecast.llamacpp.server import Refused, Server, serve, serve_vocabulary
from tunecast.llamacpp.toolchain import Runtime
from tunecast.outcome import Findings
from tunecast.tokenizer import spm
from tunecast.tokenizer.chat import HELLO, Chat, Turns

ADVICE = "Mend it with `tunecast repair FILE --tokenizer MODEL -o OUT.gguf`, which needs no training."


def check_text(header: Header, chat: Chat | None, runtime: Runtime, log: Path) -> Findings:
    """All that concerns the tokenizer and the template. No weight is read."""
    findings = soundness.check(header, ADVICE)
    if chat and header.get(fields.TOKENS):
        findings.extend(metadata.check_vocabulary(header, chat, ADVICE))
    if {"tokens", "merges"} & {check.name for check in findings.failures}:
        findings.skip("runtime", "llama.cpp cannot load this vocabulary")
        return findings
    try:
        with serve_vocabulary(runtime, header, log) as server:
            if chat:
                name = header.get(fields.PRE) or "which is missing"
                cause = f"The pre-tokenizer, {name}, is not this tokenizer's. " if chat.byte_level else ""
                findings.extend(token_ids.check_probes(server, chat, token_ids.probe_ids(chat), cause + ADVICE))
            else:
                findings.skip("token ids", "comparing ids needs --against MODEL")
            if header.get(fields.TEMPLATE):
                findings.extend(_check_template(server, header, chat))
    except Refused as error:
        findings.add("vocabulary loads", f"{error}. {ADVICE}", "")
    return findings


def own_turns(header: Header) -> Turns:
    """The file's template with the file's own special tokens."""
    tokens, types = header.get(fields.TOKENS), header.get(fields.TYPES, [])
    roles = {
        role: tokens[header.get(key)] for role, key in fields.ROLE_KEYS.items() if header.get(key) in range(len(tokens))
    }
    special = [text for text, kind in zip(tokens, types, strict=False) if kind in (spm.CONTROL, spm.USER_DEFINED)]
    return Turns(header.get(fields.TEMPLATE), roles, [*(text for text in special if text[:1] in "<["), *roles.values()])


def _check_template(server: Server, header: Header, chat: Chat | None) -> Findings:
    findings, own = Findings(), own_turns(header)
    turns = chat.turns if chat and chat.definition.template else own
    try:
        end = turns.end_of_turn
    except InputError as error:
        findings.add("stop tokens", f"{error} {ADVICE}", "")
        return findings
    encode = chat.encode if chat else server.tokenize
    examples = prompts.standard_examples(turns.source, turns.roles, encode)
    # A default system prompt or a pinned switch is a choice of whoever made the file, not a fault.
    edited = turns is not own and own.source != turns.source and own.source.endswith(turns.source)
    if edited:
        findings.warn("The file's template is the model's with settings in front, such as a default system prompt.")
    if edited or turns is own:
        examples = prompts.standard_examples(own.source, own.roles, encode)
    opening = server.tokenize(server.prompt(HELLO), as_prompt=True)[:2]
    bos = prompts.bos_of(header)
    if bos and opening == [bos[1]] * 2:
        findings.add("prompts", f"every prompt starts with two BOS tokens. {ADVICE}", "")
    else:
        # Alone, a file does not say whether its model saw a BOS that its template lacks.
        lenient = (
            bos[0] if bos and not chat and header.get(fields.ADD_BOS) is not False and not own.opens_with_bos else ""
        )
        if lenient and server.tokenize("", as_prompt=True):
            examples = [
                each.model_copy(update={"prompt": lenient + each.prompt, "prompt_ids": [bos[1], *each.prompt_ids]})
                for each in examples
                if bos
            ]
        findings.extend(prompts.check_prompts(server, examples, bos, ADVICE))
    if chat:
        expected = {example.prompt: example.prompt_ids for example in examples}
        if (wrong := token_ids.differing(server, expected, expected)) and not findings.failures:
            findings.add("prompt ids", f"{token_ids.explain(server, chat, wrong[0])}. {ADVICE}", "")
    tokens = header.get(fields.TOKENS)
    if end in tokens:
        findings.extend(prompts.check_stops(server, {tokens.index(end): end}, ADVICE))
        if tokens.index(end) not in map(header.get, (fields.EOS, fields.EOT, fields.EOM)):
            findings.warn(
                f"The header does not list {end} as a stop token. Only a runtime that knows its name stops there."
            )
    return findings


def check_weights(path: Path, header: Header, runtime: Runtime, log: Path) -> Findings:
    findings = Findings()
    try:
        with serve(runtime, path, log, options=["--check-tensors", "--chat-template", "chatml"]) as server:
            findings.add("loads", None, "llama-server loads it, and no tensor holds NaN or infinity")
            reply = server.complete(server.tokenize("The capital of France is", as_prompt=True), 4, n_probs=1)
            numbers = [each["logprob"] for each in reply.get("completion_probabilities", ())]
            problem = "its probabilities are NaN. Convert it again." if None in numbers else None
            findings.add("generation", problem, "it writes text")
    except Refused as error:
        cause = (
            "A tensor holds NaN or infinity. Convert it again, as BF16."
            if "invalid data" in str(error)
            else "Convert it again, or use a newer llama.cpp."
        )
        findings.add("loads", f"{error}. {cause}", "")
    return findings
