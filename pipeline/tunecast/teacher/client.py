"""Asks a teacher many questions. Each reply is stored as it comes, and is never asked for again."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tunecast import progress
from tunecast.config.teacher import KEY, TeacherSettings
from tunecast.errors import InputError, StageError
from tunecast.llamacpp.server import Gguf
from tunecast.store.artifacts import Store
from tunecast.store.content import unkeyed
from tunecast.teacher.replies import REJECTED, Question, Reply

if TYPE_CHECKING:
    from tunecast.teacher.connection import Connection

ALONE_AT_FIRST = 3
"""Requests go one at a time until the server takes one, or has rejected so many."""
PROBE = Question([{"role": "user", "content": "Say OK."}])
"""Tells a server that rejects some rows from one that rejects everything, as some do once the credit is spent."""
LONGEST = 8000
"""In tokens, for a local teacher."""


@dataclass(frozen=True, eq=False)
class Teacher:
    identity: str
    """A hash of its address and name, or of its weights."""
    settings: TeacherSettings = unkeyed()
    store: Store = unkeyed()
    gguf: Callable[[], Gguf] | None = unkeyed(default=None)
    """For a local one. It is called only when there is something to ask."""

    @property
    def name(self) -> str:
        return Path(self.settings.model).name if Path(self.settings.model).is_absolute() else self.settings.model

    def stored(self, question: Question) -> Reply | None:
        """One that was cut is asked for again only once it may be longer."""
        reply = Reply(**note) if (note := self.store.read_note(self._note(question))) else None
        return None if reply and reply.problem == "cut" and reply.max_tokens < self.settings.max_tokens else reply

    def ask(self, questions: Sequence[Question], what: str) -> list[Reply]:
        """`what` says what the requests hold."""
        distinct = {each.key: each for each in questions}
        known = {key: reply for key, each in distinct.items() if (reply := self.stored(each))}
        if missing := [each for key, each in distinct.items() if key not in known]:
            place = f"{self.name} at {self.settings.url}" if self.settings.url else f"{self.name}, on this machine"
            size = f"{len(missing):,} request(s) of about {sum(each.tokens for each in missing):,} tokens in all"
            progress.say(f"  Sending {size} to {place}. They hold {what}.")
            try:
                with self._connected(missing) as connection:
                    self._send(connection, missing, known)
            except StageError as error:
                raise StageError(f"{error}\nAnswers so far are kept, and the same command goes on.") from None
        return [known[each.key].read(each) for each in questions]

    def _note(self, question: Question) -> str:
        return f"teachers/{self.identity}/{question.key[:2]}/{question.key}.json"

    def _send(self, connection: "Connection", missing: list[Question], known: dict[str, Reply]) -> None:
        failed, waiting = threading.Event(), list(missing)

        def send(question: Question) -> bool:
            """Whether the server took it. What it did not costs nothing, and is not stored."""
            if failed.is_set():
                return False
            try:
                known[question.key] = reply = connection.ask(question, self.settings.max_tokens)
                if is_taken := reply.problem != REJECTED:
                    self.store.write_note(self._note(question), reply.model_dump())
                return is_taken
            except BaseException:
                failed.set()
                raise

        has_worked = bool(known)
        if not any(send(waiting.pop(0)) for _ in missing[:ALONE_AT_FIRST]):
            if not has_worked:
                raise InputError(f"The teacher takes no request: {connection.rejection}")
            if waiting:
                self._require_service(connection)
        pool = futures.ThreadPoolExecutor(self.settings.at_once)
        try:
            sent = futures.as_completed([pool.submit(send, each) for each in waiting])
            for each in progress.track(sent, "asking the teacher", len(waiting)):
                each.result()
        except KeyboardInterrupt:
            progress.say("  Waiting for the replies that are on their way. Ctrl-C again gives them up.")
            raise
        finally:
            failed.set()
            # Replies that are on their way are paid for, so they are waited for.
            pool.shutdown(cancel_futures=True)
        if known[missing[-1].key].problem == REJECTED:
            self._require_service(connection)
        if connection.rejection:
            progress.say(f"  The server rejected some requests: {connection.rejection}")

    def _require_service(self, connection: "Connection") -> None:
        if connection.ask(PROBE, self.settings.max_tokens).problem == REJECTED:
            raise StageError(f"The teacher takes no more requests: {connection.rejection}")

    @contextlib.contextmanager
    def _connected(self, questions: Sequence[Question]) -> Iterator["Connection"]:
        from tunecast.teacher.connection import Connection

        settings = self.settings
        with contextlib.ExitStack() as running:
            if self.gguf:
                longest = min(LONGEST, 2 * max(each.tokens for each in questions) + settings.max_tokens)
                serving = self.gguf().serve(self.store.log("teacher"), longest, min(settings.at_once, len(questions)))
                server = running.enter_context(serving)
                found = Connection(f"http://127.0.0.1:{server.port}/v1", self.name, server.key, 1e6, is_ours=True)
            else:
                found = Connection(str(settings.url), settings.model, os.environ.get(KEY, "").strip(), settings.timeout)
            running.enter_context(found.client)
            yield found
