"""Scores a GGUF on the held-out rows through its own template and tokenizer, so that any two can be compared."""

import json
import re
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunecast.checks import prompts, readings
from tunecast.data.encode import Example
from tunecast.engine.stage import Facts, Stage
from tunecast.errors import InputError
from tunecast.llamacpp import header as headers
from tunecast.llamacpp import vocabulary as fields
from tunecast.llamacpp.server import Server, serve
from tunecast.llamacpp.toolchain import Runtime
from tunecast.stages.data import read_examples
from tunecast.store.content import Content


@dataclass(frozen=True)
class ScoreForGate(Stage):
    """Its facts hold a score for each row, higher being better, and each row's weight."""

    kind = "gate"

    file: Content
    held_out: Content
    samples: int
    max_tokens: int
    metric: str
    """loss, exact_match, tool_call, or the name of a function in `script`."""
    script: Content | None
    runtime: Runtime

    def run(self, out: Path, log: Path) -> Facts:
        examples = read_examples(self.held_out.path, self.samples)
        if self.metric != "loss" or self.script:
            examples = [each for each in examples if each.answer is not None]
        if len(examples) < 2 or (self.metric == "tool_call" and not any(each.calls for each in examples)):
            raise InputError(f"gate.metric {self.metric} needs held-out rows that it can judge. Add some to data.eval.")
        header, own = headers.read(self.file.path), self._function()
        end = header.get(fields.EOT, header.get(fields.EOS))
        longest = 2 * max(len(each.prompt_ids) + len(each.answer_ids) for each in examples) + 64
        with serve(self.runtime, self.file.path, log, longest, len(examples)) as server:
            if self.metric == "loss" and not own:
                found = readings.side_by_side(
                    server, lambda each: self._likelihood(server, each, end), examples, "gate"
                )
                return {
                    "scores": found,
                    "weights": [min(len(each.answer_ids), self.max_tokens) for each in examples],
                }
            answers = readings.side_by_side(server, lambda each: _answer(server, each), examples, "gate")
        pairs = list(zip(answers, examples, strict=True))
        if own:
            found = [float(own(answer, each.answer, each.messages)) for answer, each in pairs]
        elif self.metric == "tool_call":
            found = [float(calls_match(answer, each)) for answer, each in pairs]
        else:
            found = [float(answer.strip() == (each.answer or "").strip()) for answer, each in pairs]
        return {"scores": found, "weights": [1] * len(found)}

    def _function(self) -> Callable[..., float] | None:
        return load_function(self.script.path, self.metric) if self.script else None

    def _likelihood(self, server: Server, example: Example, end: int) -> float:
        prompt, answer = example.prompt_ids, example.answer_ids
        if example.messages and example.answer is not None:
            text = prompts.runtime_prompt(server, example)
            prompt = server.tokenize(text, as_prompt=True)
            answer = [*server.tokenize(text + example.answer, as_prompt=True)[len(prompt) :], end]
        return sum(readings.along(server, prompt, answer[: self.max_tokens]).answer)


def load_function(script: Path, name: str) -> Callable[..., float]:
    function = runpy.run_path(str(script)).get(name)
    if not callable(function):
        raise InputError(f"gate.metric names {name}, which {script} does not define.")
    return function


def _answer(server: Server, example: Example) -> str:
    prompt = server.tokenize(prompts.runtime_prompt(server, example), as_prompt=True)
    reply = server.complete(prompt, len(example.answer_ids) + 16)
    # Unlike the reply's own text, this keeps special tokens, which some templates put before a tool call.
    written = reply["tokens"][: -1 if reply["stop_type"] == "eos" else None]
    return server.text(written)


def calls_match(answer: str, example: Example) -> bool:
    """The same functions with the same arguments, in any key order and spacing. A row with no call must get none."""
    names = [tool["function"]["name"] for tool in example.tools] or [call["name"] for call in example.calls]
    wanted, written = _objects(example.answer or ""), _objects(answer)
    if not example.calls:
        return not (written and any(name in answer for name in names))
    if not wanted:
        return answer.split() == (example.answer or "").split()
    return written == wanted and all(call["name"] in answer for call in example.calls)


def _objects(text: str) -> list[Any]:
    found, end = [], 0
    for opening in re.finditer(r"\{", text):
        if opening.start() >= end:
            try:
                value, end = json.JSONDecoder().raw_decode(text, opening.start())
            except ValueError:
                continue
            found.append({key: inner for key, inner in value.items() if key != "id" or "name" not in value})
    return found
