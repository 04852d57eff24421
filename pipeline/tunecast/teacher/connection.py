"""Sends one request to an OpenAI-compatible server. The `openai` client retries rate limits and passing faults."""

import json
import threading
import time
import urllib.parse
from typing import Any

import openai

from tunecast.config.teacher import KEY
from tunecast.errors import InputError, StageError
from tunecast.llamacpp import grammar
from tunecast.sources.download import with_retries
from tunecast.teacher.replies import REJECTED, Question, Reply

RETRIES = 8
TEMPERATURE = 0.9
OPTIONAL = ("response_format", "max_tokens", "temperature", "seed")
"""Some servers and models refuse one of these by its name."""
_ENDINGS: dict[Any, Any] = {"length": "cut", "content_filter": "refused"}


class _Garbled(StageError):
    """A reply that is no chat completion."""


class Connection:
    def __init__(self, url: str, model: str, key: str | None, timeout: float, is_ours: bool = False) -> None:
        """A server that `is_ours` is llama.cpp's, which takes a grammar."""
        if key and not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY} holds a character that no key has. Copy the key again.")
        self._url, self._model, self._key, self._is_ours = url, model, key, is_ours
        self._refused: set[str] = set()
        self._answered = threading.Event()
        self.rejection = ""
        """The server's latest reason for not taking a request."""
        on_this_machine = urllib.parse.urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        self.client = openai.OpenAI(
            base_url=url,
            # Left unset, each of these is filled from OPENAI_ variables, which are meant for another server.
            api_key=key or "none",
            default_headers=dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit),  # type: ignore[arg-type]
            timeout=openai.Timeout(timeout, connect=min(timeout, 10)),
            max_retries=RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False, trust_env=not on_this_machine),
        )

    def ask(self, question: Question, max_tokens: int) -> Reply:
        refused = set(self._refused)
        try:
            return with_retries(
                lambda: self._send(self._body(question, max_tokens, refused), max_tokens),
                lambda error, attempt: attempt if isinstance(error, _Garbled) and self._answered.is_set() else None,
            )
        except openai.APIStatusError as error:
            reason, status = self._reason(error), error.status_code
            if status in (400, 413, 422):
                named = {name for name in OPTIONAL if name in reason.replace("json_schema", "response_format")}
                if named - refused and "context" not in reason:
                    self._refused |= named
                    return self.ask(question, max_tokens)
                self.rejection = reason
                return Reply(problem=REJECTED)
            hint = f" Check the key in {KEY}." if self._key else f" Put its key in {KEY}."
            hint = hint if status in (401, 403) else " Check teacher.url, which often ends in /v1, and teacher.model."
            if status in (408, 409, 429) or status >= 500:
                raise StageError(f"{self._url} still answers {status} after {RETRIES} more tries: {reason}") from None
            raise InputError(f"{self._url} answers {status}: {reason.rstrip('.')}.{hint}") from None
        except openai.APIConnectionError as error:
            cause = self._without_key(str(error.__cause__ or error) or "no reply")
            if isinstance(error, openai.APITimeoutError) and not _never_reached(error):
                raise StageError(f"{self._url} does not answer in time. Raise teacher.timeout.") from None
            kind = StageError if self._answered.is_set() else InputError
            raise kind(
                f"{self._url} cannot be reached: {cause}. Check teacher.url, and that the server runs."
            ) from None

    def _body(self, question: Question, max_tokens: int, refused: set[str]) -> dict[str, Any]:
        body: dict[str, Any] = {"messages": question.messages, "max_tokens": max_tokens, "temperature": 0}
        body |= {} if question.seed is None else {"temperature": TEMPERATURE, "seed": question.seed}
        if question.labels and self._is_ours:
            body["extra_body"] = {"grammar": grammar.for_labels(list(question.labels))}
        elif schema := question.json_schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        body |= {"max_completion_tokens": max_tokens} if "max_tokens" in refused else {}
        return {name: value for name, value in body.items() if name not in refused}

    def _send(self, body: dict[str, Any], max_tokens: int) -> Reply:
        try:
            [choice, *_] = self._complete(body).choices
            text, refusal = choice.message.content or "", getattr(choice.message, "refusal", None)
            reply = Reply(text=text, problem="refused" if refusal else _ENDINGS.get(choice.finish_reason))
        except (AttributeError, TypeError, ValueError):
            raise _Garbled(f"{self._url} does not reply as OpenAI's API does. Check teacher.url.") from None
        self._answered.set()
        return reply.model_copy(update={"max_tokens": max_tokens, "text": self._without_key(text)})

    def _complete(self, body: dict[str, Any]) -> Any:
        """Until the server has answered once, an address that cannot be reached is not tried again."""
        if not self._answered.is_set():
            try:
                return self.client.with_options(max_retries=0).chat.completions.create(model=self._model, **body)
            except (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError) as error:
                if _never_reached(error):
                    raise
                time.sleep(_asked_to_wait(error))
        return self.client.chat.completions.create(model=self._model, **body)

    def _reason(self, error: openai.APIStatusError) -> str:
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        said = (
            error.response.headers.get("location") and f"it has moved to {error.response.headers['location']}" or said
        )
        return " ".join(self._without_key(said if isinstance(said, str) else json.dumps(said)).split())[:300]

    def _without_key(self, text: str) -> str:
        """A short one, such as `ollama`, is a placeholder."""
        return text.replace(self._key, "[the key]") if self._key and len(self._key) > 7 else text


def _never_reached(error: Exception) -> bool:
    return type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout")


def _asked_to_wait(error: Exception) -> float:
    seconds = error.response.headers.get("retry-after", "") if isinstance(error, openai.APIStatusError) else ""
    return min(60, float(seconds)) if seconds.replace(".", "", 1).isdecimal() else 0.5
