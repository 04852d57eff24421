"""Keeps llama-server running on the latest release: restarts it when it dies, and replaces it for a new release."""

import asyncio
import contextlib
import os
import threading
import time
from typing import NoReturn

import psutil

from tunecast import processes, progress
from tunecast.commands.host.releases import Release, ReleaseFinder
from tunecast.errors import StageError, TunecastError
from tunecast.llamacpp import header as headers
from tunecast.llamacpp.server import MOST_SLOTS_ON_CPU, MOST_SLOTS_ON_GPU, REQUESTS_PER_SLOT, UnparsedAnswer

POLL_SECONDS = 0.5
MAX_FAILURES, SHORT_LIFE_SECONDS = 5, 10
"""The service ends after this many servers in a row that do not start, or that die soon and without a request."""
FIRST_RETRY_SECONDS = 60
"""A release that did not load is tried again when its files change, and otherwise at doubling intervals."""
RECORD_SECONDS = 15
"""A release is recorded in the store after its files are published, so its number is looked up for this long."""
CACHE_TOKENS, CACHE_BYTES = 16_384, 2_000_000_000
"""The contexts of all slots must fit in one of these."""
MAX_LOG_BYTES = 10_000_000
STALL_SECONDS, MIN_CPU_SECONDS = 30, 0.05
"""A server that has requests, and uses no more CPU time than this for this long, is hung."""


class Backend:
    """One llama-server process."""

    def __init__(self, release: Release) -> None:
        """Start the server, and check that it can generate a token."""
        self.release, self.log = release, release.scratch / "llama-server.log"
        self.log.unlink(missing_ok=True)
        with contextlib.ExitStack() as running:
            self.server = running.enter_context(release.target.serve(release.gguf, self.log, count_slots(release)))
            with contextlib.suppress(UnparsedAnswer):
                self.server.ask("/completion", {"prompt": "Hello", "n_predict": 1})
            self.stop = running.pop_all().close
        self.started, self.exited = time.monotonic(), threading.Event()
        self.turns = asyncio.Semaphore(REQUESTS_PER_SLOT * self.server.slots)
        self.was_asked = False
        self._stop_reason = ""
        """Why Tunecast stopped a server that had not exited by itself."""
        self._last_busy, self._cpu_seconds = self.started, 0.0
        self.requests = 0
        """The requests that it is answering, or that wait for their turn."""
        threading.Thread(target=self._wait_for_exit, daemon=True).start()

    def _wait_for_exit(self) -> None:
        self.server.wait()
        self.exited.set()

    def stop_if_unresponsive(self) -> None:
        """Stop a server that lives on but will not answer its requests, so that another one can."""
        if self.exited.is_set():
            return
        if self.requests and self.server.has_closed_its_port():
            self._stop_reason = "" if self.exited.wait(POLL_SECONDS) else "llama-server was stopped"
            self.stop()
        elif self._stalled_seconds() > STALL_SECONDS:
            self._stop_reason = f"llama-server did not work on its requests for {STALL_SECONDS} s"
            self.stop()

    def _stalled_seconds(self) -> float:
        """Return how long the server has had requests without working on them."""
        with contextlib.suppress(psutil.Error):
            cpu_seconds = sum(psutil.Process(self.server.pid).cpu_times()[:2])
            if self.requests and cpu_seconds - self._cpu_seconds <= MIN_CPU_SECONDS:
                return time.monotonic() - self._last_busy
            self._last_busy, self._cpu_seconds = time.monotonic(), cpu_seconds
        return 0

    def exit_cause(self) -> str:
        if self._stop_reason or not self.server.wait():
            return self._stop_reason or "llama-server was stopped"
        try:
            return f"llama-server {processes.describe_exit(self.server.wait())}: {self.server.exit_reason()}"
        except StageError as error:
            return str(error)


def count_slots(release: Release) -> int:
    """Return how many requests are answered at once. Each has a whole context, so memory limits their number."""
    projections = ("attn_k.weight", "attn_v.weight", "attn_qkv.weight")
    tensors = headers.read(release.target.file).tensors
    bytes_per_token = 4 * sum(tensor.shape[-1] for tensor in tensors if tensor.name.endswith(projections))
    tokens = max(CACHE_TOKENS, CACHE_BYTES // bytes_per_token if bytes_per_token else 0)
    most = MOST_SLOTS_ON_GPU if release.target.runtime.uses_gpu() else MOST_SLOTS_ON_CPU
    return max(1, min(most, tokens // release.target.settings.context_length))


class Supervisor:
    """Starts and stops all processes, in the main thread. The service's thread only reads its attributes."""

    def __init__(self, finder: ReleaseFinder) -> None:
        self._finder = finder
        self._open: dict[Backend, contextlib.ExitStack] = {}
        """The live backend and those that are finishing their requests, each with what removes its release's files."""
        self._failures = 0
        self._retry_seconds, self._next_attempt = FIRST_RETRY_SECONDS, 0.0
        self.restarts = 0
        self.load_error: str | None = None
        """Why the release in the output folder is not the one that is served."""
        self.is_stopping = False
        progress.say(f"Loading {finder.first.file.name}. {finder.first.description}")
        self.live = self._load(finder.open_first())
        self._fingerprint, self._changed = self.live.release.fingerprint, time.monotonic()

    def _load(self, opening: contextlib.AbstractContextManager[Release]) -> Backend:
        with contextlib.ExitStack() as release_files:
            backend = Backend(release_files.enter_context(opening))
            self._open[backend] = release_files.pop_all()
        return backend

    def run(self) -> NoReturn:
        """Watch the server and the output folder. Raise an error if the server keeps dying."""
        try:
            while True:
                if self.live.exited.wait(POLL_SECONDS):
                    self._restart()
                    continue
                for backend in list(self._open):
                    if backend.requests or backend is self.live:
                        backend.stop_if_unresponsive()
                    else:
                        self._close(backend)
                with contextlib.suppress(OSError):
                    if self.live.log.stat().st_size > MAX_LOG_BYTES:
                        os.truncate(self.live.log, 0)
                if self.live.release.seal:
                    self._follow_folder()
        finally:
            self.is_stopping = True

    def _restart(self) -> None:
        """Replace the dead server. An exit that a request may have caused is no reason to give up."""
        dead, cause = self.live, self.live.exit_cause()
        dead.stop()
        died_by_itself = not dead.was_asked and time.monotonic() - dead.started < SHORT_LIFE_SECONDS
        self._failures = self._failures + 1 if died_by_itself else 0
        while self._failures < MAX_FAILURES:
            progress.say(f"{cause.rstrip('.')}. Restarting it.")
            time.sleep(self._failures * POLL_SECONDS)
            try:
                backend = Backend(dead.release)
            except (TunecastError, OSError) as error:
                self._failures, cause = self._failures + 1, str(error)
            else:
                self._open[backend] = self._open.pop(dead)
                self.restarts += 1
                self.live = backend
                return
        raise StageError(f"llama-server failed {MAX_FAILURES} times in a row, so it is not restarted again. {cause}")

    def _follow_folder(self) -> None:
        """Switch to the folder's release, once its files have been unchanged for one poll."""
        release, now = self.live.release, time.monotonic()
        if (fingerprint := self._finder.fingerprint()) != self._fingerprint:
            self._fingerprint, self._changed = fingerprint, now
            self._retry_seconds, self._next_attempt = FIRST_RETRY_SECONDS, now
        elif self._finder.holds(release):
            self.load_error = None
            if now < self._changed + RECORD_SECONDS and (number := self._finder.number()):
                release.number = number if self._finder.holds(release) else release.number
        elif now >= self._next_attempt:
            self._switch(release)

    def _switch(self, old: Release) -> None:
        try:
            self.live = self._load(self._finder.open_next(old))
        except Exception as error:  # noqa: BLE001  # Nothing that the folder holds may stop the release that works.
            if str(error) != self.load_error:
                progress.warn(f"The new release cannot be loaded, so {old.name} is still served. {error}")
            self.load_error = str(error) or repr(error)
            self._next_attempt = time.monotonic() + self._retry_seconds
            self._retry_seconds *= 2
        else:
            self.load_error, self._failures, self._changed = None, 0, time.monotonic()
            progress.say(f"Now serving {self.live.release.name}. {self.live.release.target.description}")

    def _close(self, backend: Backend) -> None:
        with self._open.pop(backend):
            backend.stop()

    def close(self) -> None:
        for backend in list(self._open):
            self._close(backend)
