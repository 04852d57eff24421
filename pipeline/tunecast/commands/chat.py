"""`tunecast chat`: talks to a config's published file through llama-server."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tunecast.config.load import ConfigSource, load_config
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.server import Server, serve
from tunecast.llamacpp.tools import Tools
from tunecast.store.published import published, published_file

CONTEXT = 4096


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
    file, tools = published_file(config, published(config), quant), Tools(config.llamacpp)
    tools.install(converter=False)
    context = config.export.context_length or min(
        CONTEXT, headers.read(file).of_architecture("context_length") or CONTEXT
    )
    with (
        tempfile.TemporaryDirectory(prefix="tunecast-") as folder,
        serve(tools.for_checks(), file, Path(folder) / "log", context) as server,
    ):
        yield Talk(server, temperature)
