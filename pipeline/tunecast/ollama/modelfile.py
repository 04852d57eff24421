"""A Modelfile whose template, system prompt, stop tokens and context length reproduce training."""

import math
from dataclasses import dataclass
from typing import Any

from tunecast.checks.any_file import own_turns
from tunecast.llamacpp import vocabulary as fields
from tunecast.llamacpp.header import TEMPERATURE, Header
from tunecast.ollama import go_template, layout

LEAST_CONTEXT = 4096
OWN_RENDERER = ("gemma4", "laguna", "nemotron_h", "nemotron_h_moe")
"""Ollama builds these architectures' prompts in code, whatever TEMPLATE says (ollama#14560)."""


@dataclass
class Modelfile:
    template: str | None
    """None when the chat template cannot be written in Go's template language."""
    parameters: dict[str, Any]
    warnings: list[str]
    system: str | None = None
    """Set only where Ollama ignores the template, and with it the default system prompt."""

    def text(self, *files: str) -> str:
        lines = [
            "# The template holds the default system prompt too.",
            *(f"FROM {_quoted('./' + file)}" for file in files),
        ]
        for name, values in self.parameters.items():
            lines += (
                [f"PARAMETER {name} {_quoted(each)}" for each in values]
                if name == "stop"
                else [f"PARAMETER {name} {values}"]
            )
        if self.system:
            lines.append(f'SYSTEM """{self.system}"""')
        return "\n".join([*lines, f'TEMPLATE """{self.template}"""', ""])


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text else f'"{text}"'


def compose(header: Header, context: int | None, longest: int, system: str | None = None) -> Modelfile:
    """`longest` is the longest training sample, in tokens."""
    tokens, turns = header.get(fields.TOKENS), own_turns(header)
    stops = [tokens[header.get(key)] for key in (fields.EOT, fields.EOS, fields.EOM) if key in header.fields]
    roomy = max(LEAST_CONTEXT, 2 ** math.ceil(math.log2(2 * longest + 1)))
    parameters = {
        "num_ctx": context or min(roomy, header.of_architecture("context_length") or roomy),
        # Ollama's own default changes even greedy answers.
        "repeat_penalty": 1,
        "stop": [text for text in dict.fromkeys(stops) if text.isprintable() and '"""' not in text],
    }
    if TEMPERATURE in header.fields:
        parameters["temperature"] = round(header.get(TEMPERATURE), 4)
    try:
        learned = layout.learn(turns, with_tools=False)
    except layout.Inexpressible as error:
        return Modelfile(
            None, parameters, [f"No Modelfile was written, as Ollama cannot express the chat template: {error}."]
        )
    warnings = []
    try:
        learned = layout.learn(turns, with_tools=True)
    except layout.Inexpressible as error:
        if "tool_calls" in turns.source:
            warnings.append(
                f"The Modelfile takes no tools, as Ollama cannot express that part of the chat template: {error}."
            )
    if header.get(fields.ADD_BOS):
        # Ollama adds BOS itself.
        opening = {
            gap: text.removeprefix(turns.roles["bos_token"])
            for gap, text in learned.gaps.items()
            if gap.before == "start"
        }
        learned.gaps |= opening
    if header.get("general.architecture") not in OWN_RENDERER:
        return Modelfile(go_template.write(learned), parameters, warnings)
    warnings.append(
        "Ollama builds this family's prompts in its makers' format, and ignores the Modelfile's template. "
        "`tunecast ollama` shows whether they equal training's."
    )
    if system and ('"""' in system or system.endswith('"')):
        warnings.append("The Modelfile cannot quote the system prompt, so send it with each request to Ollama.")
        system = None
    return Modelfile(go_template.write(learned), parameters, warnings, system)
