"""`tunecast ollama`: creates the published model in Ollama, and holds its prompts and answers against the reference."""

import os
from collections.abc import Sequence

from tunecast import progress
from tunecast.checks import prompts
from tunecast.checks.any_file import own_turns
from tunecast.commands.chat import Target
from tunecast.config.schema import Config
from tunecast.data.encode import Example
from tunecast.data.thoughts import Thoughts, form_of
from tunecast.errors import InputError
from tunecast.evaluation.reference import Reference, ReferenceRow
from tunecast.llamacpp import header as headers
from tunecast.llamacpp import vocabulary as fields
from tunecast.llamacpp.server import serve
from tunecast.ollama import modelfile
from tunecast.ollama.client import Ollama
from tunecast.outcome import Findings, Outcome
from tunecast.results import Result
from tunecast.stages.publish.card import ollama_name
from tunecast.store import files
from tunecast.store.artifacts import Store
from tunecast.store.published import current, published, published_file, require_as_written
from tunecast.tokenizer.chat import Turns

ROWS = 20
FRESH_TOKENS = 16
Asked = tuple[Example, int, list[str]]
"""A prompt, the tokens to allow, and the answers that count as the same."""
LEAST_AGREEMENT = 0.8
"""Ollama's kernels round differently from llama.cpp's, so a near tie may fall the other way."""


def create(config: Config, name: str | None, quant: str | None) -> tuple[Result, str]:
    report, name = published(config), name or ollama_name(config.name)
    path = published_file(config, report, quant)
    file = next(each for each in report.files if each.path == path)
    header = headers.read(path)
    rows = _reference_rows(config)
    longest = max((len(row.example.prompt_ids) + len(row.example.answer_ids) for row in rows), default=0)
    written = modelfile.compose(header, config.export.context_length, longest, config.data.system)
    if written.template is None:
        raise InputError(written.warnings[0])
    ollama = Ollama()
    progress.say(f"Creating {name} in the Ollama at {ollama.address}")
    parts = {each.sha256: each.path for each in (file, report.projector) if each}
    for part in parts.values():
        require_as_written(config, part.name)
    ollama.create(name, parts, written.template, written.parameters, written.system)

    result, turns = Result(name=name, warnings=written.warnings), own_turns(header)
    examples = prompts.standard_examples(turns.source, turns.roles, lambda text: [])
    examples += [row.example for row in rows[:ROWS] if row.example.messages and not config.export.chat_template]
    # The Modelfile's warning has said where it takes no tools.
    can_call = ".ToolCalls" in written.template or header.get("general.architecture") in modelfile.OWN_RENDERER
    examples = [each for each in examples if can_call or not each.tools]
    bos = turns.roles["bos_token"] if header.get(fields.ADD_BOS) else ""
    result.extend(_check_prompts(ollama, name, examples, bos), path.name)
    asked = [
        (
            row.example,
            len(row.trained.greedy or row.example.answer_ids),
            [said.answers[each] for each in ("trained", file.quant) if each in said.answers],
        )
        for row, said in zip(rows, report.answers, strict=False)
        if row.example.messages
        and "trained" in said.answers
        and not said.images
        and (can_call or not row.example.tools)
    ]
    if any(row.images for row in report.answers):
        result.skip("Ollama images", "Ollama places and resizes images in its own way, and is asked with text alone")
    asked = asked[:ROWS] or _asked_afresh(config, file.quant, report)
    result.extend(_check_answers(ollama, name, asked, turns), path.name)
    if result.failures:
        result.fail(f"{name} was created, but does not behave as trained in Ollama:\n{result.failure_text()}")
    return result, name


def _reference_rows(config: Config) -> list[ReferenceRow]:
    release = current(config, store := Store())
    reference = release and store.find(next(each for each in release.artifacts if each.startswith("reference/")))
    return Reference.load(reference.path / "reference.json").rows if reference and not store.damage(reference) else []


def _check_prompts(ollama: Ollama, name: str, examples: Sequence[Example], bos: str) -> Findings:
    findings, problem = Findings(), None
    for example in examples:
        built = bos + ollama.prompt(name, example.messages, example.tools)
        if built == example.prompt:
            continue
        if example.tools and sorted(built) == sorted(example.prompt):
            findings.warn(
                "Ollama keeps the keys of tool definitions and arguments in its own order, which is not training's."
            )
            continue
        start = max(0, len(os.path.commonprefix([built, example.prompt])) - 20)
        problem = (
            problem
            or f"training had {example.prompt[start : start + 80]!r}, and Ollama builds {built[start : start + 80]!r}"
        )
    findings.add("Ollama prompts", problem, f"{len(examples)} prompts equal training's")
    return findings


def _asked_afresh(config: Config, quant: str, report: Outcome) -> list[Asked]:
    """Without the run's store, the checked file answers the report's prompts in llama.cpp."""
    target, found = Target.find(config, (), quant), []
    with files.temporary() as folder, serve(target.runtime, target.file, folder / "log", target.context) as server:
        for row in progress.track(report.answers[:ROWS], "asking llama.cpp", len(report.answers[:ROWS])):
            example = Example(messages=[{"role": "user", "content": row.prompt}], prompt="", prompt_ids=[])
            reply = server.complete(server.tokenize(server.prompt(example.messages), as_prompt=True), FRESH_TOKENS)
            found.append((example, FRESH_TOKENS, [reply["content"]]))
    return found


def _check_answers(ollama: Ollama, name: str, known: Sequence[Asked], turns: Turns) -> Findings:
    findings, differing = Findings(), []
    for example, limit, answers in progress.track(known, "asking Ollama", len(known)):
        message = ollama.answer(name, example.messages, example.tools, limit)["message"]
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        accepted = [answer.strip() for answer in answers]
        if calls:
            same = any(
                all(called in text and all(map(text.__contains__, arguments)) for called, arguments in calls)
                for text in accepted
            )
        else:
            same = (message.get("thinking", "").strip(), message["content"].strip()) in [
                _thought_and_text(turns, example.prompt or turns.render(example.messages, prompt=True), text)
                for text in accepted
            ]
        became = {key: value for key, value in message.items() if value and key != "role"}
        differing += [] if same else [f"{accepted[0][:80]!r} became {became!r:.160}"]
    stated = f"{len(known) - len(differing)} of {len(known)} greedy answers equal the reference's or the checked file's"
    too_many = len(differing) > (1 - LEAST_AGREEMENT) * len(known) + 1e-9
    findings.add("Ollama answers", f"only {stated}: {differing[0]}" if too_many else None, stated)
    return findings


def _thought_and_text(turns: Turns, prompt: str, written: str) -> tuple[str, str]:
    """As llama-server tells them apart. An answer that was cut short may be all thought."""
    form = form_of(turns)
    if not form.known:
        return "", written
    if parts := form.split(prompt, written):
        return parts[0], Thoughts.under(turns).answer(written)
    return written.removeprefix(form.opening.strip()).strip(), ""
