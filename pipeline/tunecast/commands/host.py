"""`tunecast host`: serves a file on llama-server's OpenAI-compatible endpoint, until it is stopped."""

import ipaddress
import os
import shlex
import socket
from pathlib import Path

from tunecast import processes, progress
from tunecast.commands.chat import Target
from tunecast.errors import InputError, StageError
from tunecast.evaluation.task import GRAMMAR, SCHEMA
from tunecast.llamacpp import header as headers
from tunecast.store import output

KEY = "LLAMA_API_KEY"


def host(target: Target, address: str, port: int, with_schema: bool = True) -> None:
    try:
        with socket.create_server((address, port)) as probe:
            bound, port = probe.getsockname()[:2]
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {address}:{port}: {error}. Choose another --host or --port.") from error
    if not ipaddress.ip_address(bound).is_loopback and not os.environ.get(KEY):
        progress.say(f"Warning: anyone who reaches {bound}:{port} can use the model. Set {KEY} to ask for a key.")
    command = [target.runtime.program("llama-server"), "-m", target.file, "--alias", target.file.stem, "--jinja"]
    command += ["--host", bound, "--port", port, "-c", target.context, "--offline", "--log-verbosity", 1]
    if projector := target.gguf(Path()).projector:
        command += projector.options
    if (temperature := headers.read(target.file).get(headers.TEMPERATURE)) is not None:
        command += ["--temp", f"{temperature:.4g}"]
    if with_schema and {GRAMMAR, target.file.name} <= output.written(folder := target.file.absolute().parent).keys():
        if not (folder / GRAMMAR).is_file():
            raise InputError(f"{folder / GRAMMAR} is missing. `tunecast export` puts it back, or add --no-schema.")
        command += ["--grammar-file", folder / GRAMMAR]
        progress.say(f"Answers are held to {SCHEMA}, whatever the prompt. --no-schema lifts that.")
    progress.say(f"$ {shlex.join(map(str, command))}")
    progress.say(f"{target.file.stem} is at http://{bound}:{port}/v1 once it has loaded. Ctrl-C stops it.")
    try:
        with processes.child(command, 2, grace=5) as process:
            raise StageError(f"llama-server {processes.ending(process.wait())}.")
    except KeyboardInterrupt:
        return
