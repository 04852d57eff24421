"""`tunecast ollama`: creates the published model in Ollama, and holds its prompts and answers against the reference."""

import os
from collections.abc import Sequence

from tunecast import progress
from tunecast.checks import prompts
from tunecast.checks.any_file import own_turns
from tunecast.checks.record import Reference, ReferenceRow
from tunecast.config.schema import Config
from tunecast.data.encode import Example
from tunecast.errors import InputError
from tunecast.llamacpp import header as headers
from tunecast.llamacpp import vocabulary as fields
from tunecast.ollama import modelfile
from tunecast.ollama.client import Ollama
from tunecast.outcome import Answers, Findings
from tunecast.results import Result
from tunecast.stages.publish.card import ollama_name
from tunecast.store.artifacts import Store
from tunecast.store.published import current, published, published_file

ROWS = 20
LEAST_AGREEMENT = 0.8
"""Ollama's kernels round differently from llama.cpp's, so a near tie may fall the other way."""


def create(config: Config, name: str | None, quant: str | None) -> tuple[Result, str]:
    report, name = published(config), name or ollama_name(config.name)
    path = published_file(config, report, quant)
    file, header, rows = (
        next(each for each in report.files if each.path == path),
        headers.read(path),
        _reference_rows(config),
    )
    longest = max((len(row.example.prompt_ids) + len(row.example.answer_ids) for row in rows), default=0)
    written = modelfile.compose(header, config.export.context_length, longest)
    if written.template is None:
        raise InputError(written.warnings[0])
    ollama = Ollama()
    progress.say(f"Creating {name} in the Ollama at {ollama.address}")
    ollama.create(name, path, file.sha256, written.template, written.parameters)

    result, turns = Result(name=name, warnings=written.warnings), own_turns(header)
    examples = prompts.standard_examples(turns.source, turns.roles, lambda text: [])
    examples += [row.example for row in rows[:ROWS] if row.example.messages and not config.export.chat_template]
    bos = turns.roles["bos_token"] if header.get(fields.ADD_BOS) else ""
    result.extend(_check_prompts(ollama, name, examples, bos), path.name)
    result.extend(_check_answers(ollama, name, list(zip(rows, report.answers, strict=False)), file.quant), path.name)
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


def _check_answers(ollama: Ollama, name: str, rows: Sequence[tuple[ReferenceRow, Answers]], quant: str) -> Findings:
    findings = Findings()
    known = [(row, said.answers) for row, said in rows if row.example.messages and "trained" in said.answers][:ROWS]
    if not known:
        findings.skip("Ollama answers", "the store has no greedy answers of the trained model for this release")
        return findings
    differing = []
    for row, answers in progress.track(known, "asking Ollama", len(known)):
        limit = len(row.trained.greedy or row.example.answer_ids)
        message = ollama.answer(name, row.example.messages, row.example.tools, limit)["message"]
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        accepted = [answers[each].strip() for each in ("trained", quant) if each in answers]
        if calls:
            same = any(
                all(called in text and all(map(text.__contains__, arguments)) for called, arguments in calls)
                for text in accepted
            )
        else:
            same = message["content"].strip() in accepted
        differing += [] if same else [f"{accepted[0][:80]!r} became {message['content'][:80] or calls!r}"]
    stated = f"{len(known) - len(differing)} of {len(known)} greedy answers equal the reference's or the checked file's"
    too_many = len(differing) > (1 - LEAST_AGREEMENT) * len(known) + 1e-9
    findings.add("Ollama answers", f"only {stated}: {differing[0]}" if too_many else None, stated)
    return findings
