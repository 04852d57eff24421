"""Child processes that never outlive Tunecast, even after `kill -9`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from tunecast.errors import StageError

# The child leads a process group of its own. Before it becomes the program, it forks a watcher that blocks
# on a pipe whose other end only Tunecast holds. However Tunecast ends, the pipe closes and the group dies.
_GUARD = """
import os, signal, sys
lifeline = int(sys.argv[1])
if os.fork() == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.closerange(0, lifeline)
    os.closerange(lifeline + 1, 4096)
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
os.close(lifeline)
os.execvp(sys.argv[2], sys.argv[2:])
"""


@contextlib.contextmanager
def child(
    command: Sequence[object],
    output: IO[Any] | int | None,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    grace: float = 0,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` for the length of the block. `grace` is the time it gets between SIGTERM and SIGKILL."""
    watched, held = os.pipe()
    try:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARD, str(watched), *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env,
            pass_fds=(watched, *pass_fds),
            start_new_session=True,
        )
    finally:
        os.close(watched)
    try:
        yield process
    finally:
        try:
            if grace and process.poll() is None:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(grace)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            os.close(held)
            process.wait()


def run(
    what: str,
    command: Sequence[object],
    log: Path,
    env: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] | None = None,
) -> list[str]:
    """Run a program to its end, with its output appended to `log`, and return the output's lines."""
    lines = []
    with log.open("a", encoding="utf-8") as kept, child(command, subprocess.PIPE, env) as process:
        print("$", *command, file=kept, flush=True)
        assert process.stdout is not None
        with open(process.stdout.fileno(), encoding="utf-8", errors="replace", closefd=False) as output:
            for line in output:
                kept.write(line)
                lines.append(line.rstrip())
                if on_line:
                    on_line(line)
        process.stdout.close()
        status = process.wait()
    if status:
        raise StageError(f"{what} {ending(status)}: {last_words(lines)}")
    return lines


def ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, which most often means that memory ran out"
    return f"crashed ({signal.Signals(-status).name})" if status < 0 else "failed"


def last_words(lines: Sequence[str]) -> str:
    """The line of a program's output that best explains its failure."""
    said = [line.strip() for line in lines if line.strip()]
    for sign in ("No space left", "error loading model", "GGML_ASSERT", "invalid data", "failed to quantize:"):
        for line in said:
            if sign in line:
                return line[-400:]
    errors = [line for line in said if "error" in line.lower()]
    return (errors or said or ["it printed nothing"])[-1][-400:]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
