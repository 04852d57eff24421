"""`tunecast chat`: talks to a config's published file, or to any GGUF, through llama-server."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunecast.commands.verify import own_llamacpp
from tunecast.config.load import ConfigSource, load_config
from tunecast.config.schema import Config
from tunecast.data.columns import BadRow
from tunecast.data.messages import read_tools
from tunecast.errors import InputError
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.projector import Projector
from tunecast.llamacpp.server import Gguf, Server
from tunecast.llamacpp.toolchain import Runtime
from tunecast.llamacpp.tools import Tools
from tunecast.stages.source import find_models
from tunecast.stages.untuned import original_gguf
from tunecast.store import files
from tunecast.store.artifacts import Store
from tunecast.store.content import Content
from tunecast.store.published import published, published_file, require_as_written
from tunecast.vision.image_store import as_seen, encoded
from tunecast.vision.layouts import LAYOUTS

CONTEXT = 4096
Message = Mapping[str, Any]


@dataclass(frozen=True)
class Target:
    file: Path
    runtime: Runtime
    context: int
    config: Config | None
    projector: Path | None

    @classmethod
    def find(cls, source: ConfigSource, overrides: Sequence[str], quant: str | None) -> "Target":
        if isinstance(source, Mapping | Config) or not str(source).lower().endswith(".gguf"):
            config = load_config(source, overrides)
            file = published_file(config, report := published(config), quant)
            if projector := report.projector.path if report.projector else None:
                require_as_written(config, projector.name)
        elif overrides or quant:
            raise InputError(f"{source} is a GGUF, so it takes neither --quant nor key=value settings.")
        else:
            config, file = None, Path(source).expanduser()
            beside = file.with_name(f"{file.stem.rpartition('-')[0]}-mmproj.gguf")
            projector = beside if beside.is_file() else None
        most = headers.read(file).of_architecture("context_length") or CONTEXT
        tools = Tools(config.llamacpp if config else own_llamacpp())
        tools.install(converter=False)
        context = (config and config.export.context_length) or min(CONTEXT, most)
        return cls(file, tools.for_checks(), context, config, projector)

    def gguf(self, images: Path) -> Gguf:
        """A config tells the size at which training took images. For a bare file, llama.cpp chooses."""
        if not self.projector:
            return Gguf(Content("", self.file), self.runtime)
        processor = None
        if self.config:
            source = find_models(self.config, Store(), fetch=True)
            if source.model.json("config.json").get("model_type") in LAYOUTS:
                processor = source.image_processor(self.config, self.config.output / "tokenizer", images)
        return Gguf(
            Content("", self.file), self.runtime, projector=Projector(Content.of_file(self.projector), processor)
        )


@dataclass
class Talk:
    server: Server
    opening: list[Message]
    options: dict[str, Any]
    messages: list[Message]

    def say(self, *said: Message) -> Iterator[str]:
        """The answer as it comes. A tool call comes last, as one line of JSON."""
        asked = [*self.messages, *said]
        opening = [] if asked[0].get("role") == "system" else self.opening
        request = {"messages": [*opening, *asked], "reasoning_format": "none", "max_tokens": CONTEXT // 4}
        answer, calls = "", dict[int, dict[str, str]]()
        for event in self.server.stream("/v1/chat/completions", request | self.options):
            for delta in (choice["delta"] for choice in event.get("choices", ())):
                answer += (piece := delta.get("content") or "")
                yield piece
                for part in delta.get("tool_calls", ()):
                    call = calls.setdefault(part["index"], {"name": "", "arguments": ""})
                    call |= {key: text + part["function"].get(key, "") for key, text in call.items()}
        for at, call in enumerate(calls.values()):
            yield (
                ("\n" if at or answer else "")
                + f'{{"name": {json.dumps(call["name"])}, "arguments": {call["arguments"]}}}'
            )
        made = [{"id": f"call{at:05d}", "type": "function", "function": call} for at, call in calls.items()]
        self.messages = [*asked, {"role": "assistant", "content": answer, **({"tool_calls": made} if made else {})}]

    def with_images(self, message: Message, images: Sequence[Path]) -> Message:
        if not images:
            return message
        if not (projector := self.server.projector):
            raise InputError("This file has no projector, so it takes no images.")
        parts = []
        for path in images:
            try:
                image = as_seen(path.expanduser().read_bytes())
            except (OSError, InputError) as error:
                raise InputError(f"The image {path} cannot be used: {getattr(error, 'strerror', error)}.") from error
            image = projector.image_processor.resize(image) if projector.image_processor else image
            address = f"data:image/png;base64,{encoded(image)}"
            parts.append({"type": "image_url", "image_url": {"url": address}})
        return {**message, "content": [*parts, {"type": "text", "text": message["content"]}]}

    def turn(self, line: str) -> Message:
        """After a tool call, what is typed is the tool's result."""
        calls = self.messages[-1].get("tool_calls") if self.messages else None
        return (
            {"role": "tool", "tool_call_id": calls[0]["id"], "content": line}
            if calls
            else {"role": "user", "content": line}
        )


@contextlib.contextmanager
def open_chat(
    target: Target,
    temperature: float = 0,
    system: str | None = None,
    tools: Path | Sequence[Any] | None = None,
    compare: bool = False,
) -> Iterator[dict[str, Talk]]:
    """The conversations by name: `tuned`, and with `compare` the `original` too."""
    options = {"temperature": temperature, **({"tools": _tools(tools)} if tools else {})}
    with files.temporary() as folder, contextlib.ExitStack() as running:
        talks, tuned = {}, target.gguf(folder)
        models = {"tuned": (tuned, system)}
        if compare:
            if target.config is None:
                raise InputError("--compare needs the config, since a GGUF does not hold its original.")
            # The published file has data.system in its template, and the original must be told.
            models["original"] = original_gguf(target.config, tuned), system or target.config.data.system
        for name, (gguf, opening) in models.items():
            server = running.enter_context(gguf.serve(folder / name, target.context, 1))
            talks[name] = Talk(server, [{"role": "system", "content": opening}] if opening else [], options, [])
        yield talks


def _tools(given: Path | Sequence[Any]) -> list[Any]:
    try:
        return read_tools(given.read_text(encoding="utf-8-sig") if isinstance(given, Path) else list(given))
    except (BadRow, OSError, UnicodeDecodeError) as error:
        name = given if isinstance(given, Path) else "tools"
        raise InputError(f"{name} must be a JSON list of tools, as in OpenAI's API: {error}") from error
