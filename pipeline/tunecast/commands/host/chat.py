"""Answers a chat request: with the local model, with the fallback, or with an abstention."""

import asyncio
import dataclasses
import random
from dataclasses import dataclass, field

import pydantic_core
from starlette.requests import Request
from starlette.types import Send

from tunecast.commands.host import protocol
from tunecast.commands.host.connections import Reply
from tunecast.commands.host.fallback import MAX_REASON_CHARACTERS, VIA, Fallback, FallbackError, with_task
from tunecast.commands.host.local_request import (
    format_mismatch,
    local_request,
    mismatch,
    parse_request,
    with_images_as_trained,
)
from tunecast.commands.host.metrics import Metrics, Outcome
from tunecast.commands.host.protocol import END_OF_STREAM, ApiError, Json, Stream
from tunecast.commands.host.releases import Release
from tunecast.commands.host.request_log import RequestLog
from tunecast.commands.host.supervisor import Backend
from tunecast.commands.host.upstream import Upstream
from tunecast.serving.answering import CHAT_PATH, read_prediction
from tunecast.serving.confidence import ConfidenceRule

CONTEXT_EXCEEDED = "exceed_context_size_error"


@dataclass
class Exchange:
    """One chat request, and what has been sent in reply. It outlives a llama-server that dies."""

    body: Json
    stream: Stream
    release: Release | None = None
    """The release that was asked last."""
    chunks: list[Json] = field(default_factory=list)
    """The chunks that were passed on as they came."""
    seed: int = field(default_factory=lambda: random.getrandbits(31))
    """Lets a restarted server repeat a sampled answer, and so continue a stream."""


@dataclass(frozen=True)
class LocalAnswer:
    release: Release
    completion: Json | None = None
    confidence: float | None = None
    reason: str | None = None
    """Why the local model abstains, if it does."""

    def summary(self, answered_by: str = "local") -> Json:
        """Return the reply's `tunecast` object."""
        abstained = self.reason is not None and answered_by == "local"
        summary = {"confidence": self.confidence, "abstained": abstained, "answered_by": answered_by}
        return summary | {"release": self.release.number} | ({"reason": self.reason} if abstained else {})


class Chat:
    def __init__(self, upstream: Upstream, metrics: Metrics, fallback: Fallback | None, log: RequestLog | None) -> None:
        self._upstream, self._metrics, self._fallback, self._log = upstream, metrics, fallback, log

    async def answer(self, request: Request, data: bytes, send: Send) -> Outcome:
        """Send the reply to a chat request, and return who gave it."""
        via = request.headers.get(VIA, "") if self._fallback else ""
        if self._fallback and self._fallback.id in via:
            raise ApiError(508, "host.fallback.url leads back to the service that sent the request.")
        exchange = Exchange(parse_request(data), Stream(send))
        try:
            local = await self._answer_locally(exchange)
        except ApiError as error:
            if not exchange.stream.has_started:
                raise
            await exchange.stream.write(protocol.event({"error": error.error}), is_last=True)
            return "error"
        self._metrics.count_decision(local.release, local.reason is not None)
        outcome, completion = await self._choose_reply(exchange.body, local, via)
        if self._log and not self._log.write(exchange.body, completion):
            self._metrics.log_failures.inc()
        if exchange.stream.has_started:
            await exchange.stream.write(END_OF_STREAM, is_last=True)
        elif exchange.body.get("stream"):
            include_usage = bool((exchange.body.get("stream_options") or {}).get("include_usage"))
            events = map(protocol.event, protocol.as_chunks(completion, include_usage))
            await exchange.stream.write(b"".join([*events, END_OF_STREAM]), is_last=True)
        else:
            await protocol.json_response(completion)(request.scope, request.receive, send)
        return outcome

    async def _answer_locally(self, exchange: Exchange) -> LocalAnswer:
        """Ask the local model. A request that it cannot process is left to the fallback, if there is one."""
        try:
            return await self._upstream.run(lambda backend: self._ask(backend, exchange))
        except ApiError as error:
            is_clients_fault = error.status < 500 and error.error["type"] != CONTEXT_EXCEEDED
            if is_clients_fault or exchange.stream.has_started or not self._fallback:
                raise
            reason = f"The model cannot process the request: {str(error)[:MAX_REASON_CHARACTERS].rstrip('.')}."
            return LocalAnswer(exchange.release or self._upstream.supervisor.live.release, reason=reason)

    async def _choose_reply(self, body: Json, local: LocalAnswer, via: str) -> tuple[Outcome, Json]:
        if local.completion and not local.reason:
            return "local", protocol.marked(local.completion, local.summary())
        if self._fallback:
            # A slow fallback must not fill the queue of the local model.
            self._metrics.queue_length -= 1
            try:
                completion = await self._fallback.ask(with_task(body, local.release), via)
                return "fallback", protocol.marked(completion, local.summary("fallback"))
            except FallbackError as error:
                self._metrics.fallback_failures[error.cause].inc()
                local = dataclasses.replace(local, reason=f"{local.reason} {error}")
            finally:
                self._metrics.queue_length += 1
        message = {"role": "assistant", "content": None, "refusal": local.reason}
        choices = _repeated({"message": message, "logprobs": None, "finish_reason": "stop"}, body)
        usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
        completion = local.completion or protocol.empty_completion(local.release.target.file.stem) | {"usage": usage}
        return "abstained", protocol.marked(completion | {"choices": choices}, local.summary())

    async def _ask(self, backend: Backend, exchange: Exchange) -> LocalAnswer:
        """Make one attempt at a local answer."""
        release, settings = backend.release, backend.release.target.settings
        if exchange.chunks and release is not exchange.release:
            raise _broken_stream()
        exchange.release = release
        other_request = mismatch(settings, exchange.body)
        may_decline = release.can_abstain or self._fallback
        if may_decline and (reason := other_request or format_mismatch(settings, exchange.body)):
            return LocalAnswer(release, reason=reason)
        if other_request:
            settings = dataclasses.replace(settings, fixed_request=False, confidence=None)
        request = local_request(settings, exchange.body)
        if request.get("stream") and request.get("seed", -1) == -1:
            request["seed"] = exchange.seed
        if not backend.server.reuses_prompts:
            request["cache_prompt"] = False
        if projector := backend.server.projector:
            request = await asyncio.to_thread(with_images_as_trained, projector, request)
        data = pydantic_core.to_json(request)
        async with self._upstream.connections.request(backend.server, "POST", CHAT_PATH, data) as reply:
            if reply.status != 200:
                raise _error_in(await reply.read(), reply.status)
            if request.get("stream"):
                await _relay(reply, exchange, LocalAnswer(release).summary())
                return LocalAnswer(release, protocol.from_chunks(exchange.chunks))
            completion = protocol.parse(await reply.read())
        if not settings.confidence:
            return LocalAnswer(release, completion)
        prediction, [choice] = read_prediction(settings, completion), completion["choices"]
        completion["choices"] = _repeated(
            choice | {"logprobs": _requested_logprobs(choice, exchange.body)}, exchange.body
        )
        reason = _abstention_reason(settings.confidence) if prediction.abstained else None
        return LocalAnswer(release, completion, prediction.confidence, reason)


async def _relay(reply: Reply, exchange: Exchange, summary: Json) -> None:
    """Pass on llama-server's chunks as they come. After a restart, skip those that the client has already."""
    already_sent, unfinished_line = iter(exchange.chunks.copy()), b""
    while part := await reply.next_part():
        *lines, unfinished_line = (unfinished_line + part).split(b"\n")
        for data in (line[6:] for line in lines if line.startswith(b"data: {")):
            if "error" in (chunk := protocol.parse(data)):
                raise _error_in(data, 500)
            if not (earlier := next(already_sent, None)):
                chunk = protocol.marked(chunk | {"id": (exchange.chunks or [chunk])[0]["id"]}, summary)
                exchange.chunks.append(chunk)
                await exchange.stream.write(protocol.event(chunk))
            elif _deltas(earlier) != _deltas(chunk):
                raise _broken_stream()
    if not any(choice.get("finish_reason") for chunk in exchange.chunks[-2:] for choice in chunk["choices"]):
        raise EOFError("The stream ended before the answer did.")


def _deltas(chunk: Json) -> list[Json]:
    return [choice["delta"] for choice in chunk["choices"]]


def _broken_stream() -> ApiError:
    return ApiError(
        502, "llama-server stopped in mid-answer, and the same answer could not be continued after its restart."
    )


def _error_in(data: bytes, status: int) -> ApiError:
    """Return llama-server's own error, for the client."""
    try:
        error = protocol.parse(data)["error"]
        return ApiError(status, error["message"], error)
    except (ValueError, LookupError, TypeError):
        return ApiError(status, f"llama-server answered with status {status}.")


def _repeated(choice: Json, body: Json) -> list[Json]:
    """Return the `n` choices that the client asked for. Greedy answers are all the same."""
    return [choice | {"index": index} for index in range(body.get("n") or 1)]


def _requested_logprobs(choice: Json, body: Json) -> Json | None:
    if not (body.get("logprobs") and choice.get("logprobs")):
        return None
    count = body.get("top_logprobs") or 0
    return {
        "content": [token | {"top_logprobs": token["top_logprobs"][:count]} for token in choice["logprobs"]["content"]]
    }


def _abstention_reason(rule: ConfidenceRule) -> str:
    if rule.threshold is None:
        return f"No threshold was shown to reach an accuracy of {rule.accuracy:g}, so the model answers nothing."
    return f"The model's confidence is below the threshold of {rule.threshold:g}."
