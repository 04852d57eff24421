"""Finds a config's published file, and talks to it through llama-server."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tunecast.config.load import ConfigSource, load_config
from tunecast.config.schema import Config
from tunecast.errors import InputError
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.server import Server, serve
from tunecast.llamacpp.tools import Tools
from tunecast.results import Result
from tunecast.store import files, output
from tunecast.store.hashing import file_digest

CONTEXT = 4096


def published(config: Config) -> Result:
    """The report of what is in the output folder, once the files there are known to be the ones that passed."""
    report = files.read_json(config.output / "report.json")
    if not report or not output.ledger(config.output).get("release"):
        raise InputError(f"Nothing has been published to {config.output}. Use `tunecast run` first.")
    for name, digests in output.written(config.output).items():
        path = config.output / name
        if name not in output.EDITABLE and not (path.is_file() and file_digest(path) in digests):
            raise InputError(f"{path} is missing or is not the file that was checked. `tunecast export` puts it back.")
    result = Result(**report)
    for file in result.files:
        file.path = config.output / file.path.name
    return result


def published_file(result: Result, quant: str | None) -> Path:
    """The file of that type, or the smallest."""
    whole = [file for file in result.files if file.quant != "LoRA" and (not quant or file.quant == quant.upper())]
    if not whole:
        raise InputError(
            f"No {quant} file has been published. There are: {', '.join(file.quant for file in result.files)}."
        )
    return min(whole, key=lambda file: file.bytes).path


class Talk:
    def __init__(self, server: Server, temperature: float) -> None:
        self._server, self._temperature = server, temperature
        self.messages: list[dict[str, str]] = []

    def say(self, text: str) -> Iterator[str]:
        asked = [*self.messages, {"role": "user", "content": text}]
        request = {
            "messages": asked,
            "temperature": self._temperature,
            "reasoning_format": "none",
            "max_tokens": CONTEXT // 4,
        }
        answer = ""
        for event in self._server.stream("/v1/chat/completions", request):
            piece = "".join(choice["delta"].get("content") or "" for choice in event.get("choices", ()))
            answer += piece
            yield piece
        self.messages = [*asked, {"role": "assistant", "content": answer}]


@contextlib.contextmanager
def open_chat(
    source: ConfigSource, overrides: Sequence[str], quant: str | None, temperature: float = 0
) -> Iterator[Talk]:
    config = load_config(source, overrides)
    file, tools = published_file(published(config), quant), Tools(config.llamacpp)
    tools.install(converter=False)
    context = config.export.context_length or min(
        CONTEXT, headers.read(file).of_architecture("context_length") or CONTEXT
    )
    with (
        tempfile.TemporaryDirectory(prefix="tunecast-") as folder,
        serve(tools.for_checks(), file, Path(folder) / "log", context) as server,
    ):
        yield Talk(server, temperature)
