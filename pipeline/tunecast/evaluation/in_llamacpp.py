"""The backend for a GGUF in llama-server."""

import concurrent.futures
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from tunecast import progress
from tunecast.checks.prompts import runtime_prompt
from tunecast.data.encode import Example
from tunecast.evaluation.answers import FLOOR, Logprobs, Query
from tunecast.llamacpp.server import Refused, Server
from tunecast.vision.image_processor import has_images

T = TypeVar("T")
R = TypeVar("R")
LISTED = 60
"""The fewest tokens asked for at each position."""


class ServerBackend:
    slow = False

    def __init__(
        self, server: Callable[[], Server], stops: Iterable[int], decode: Callable[[list[int]], str], label: str
    ) -> None:
        """`server` is called only when there is something to ask."""
        self._server, self.stops, self._decode, self._label = server, set(stops), decode, label

    def decode(self, ids: list[int]) -> str:
        return self._decode(ids)

    def logprobs(self, queries: Sequence[Query]) -> Iterator[Logprobs]:
        def ask(query: Query) -> Logprobs:
            found = logprobs(server, query.example.prompt_ids, query.along, max(LISTED, query.listed))
            if query.top_ids:
                return found.at(query.top_ids)
            return found if query.listed else found.unlisted()

        return in_parallel(server := self._server(), ask, queries, f"scoring {self._label}")

    def generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> Iterator[list[int]]:
        def ask(asked: tuple[list[int], int]) -> list[int]:
            reply = server.complete(*asked)
            if not reply["tokens"]:
                raise Refused("it writes nothing")
            if reply["stop_type"] == "eos":
                self.stops.add(reply["tokens"][-1])
            return list(reply["tokens"])

        server = self._server()
        return in_parallel(server, ask, list(zip(prompts, limits, strict=True)), f"asking {self._label}")


def as_served(server: Server, example: Example, stops: Sequence[int]) -> Example:
    """The row through the file's own template and tokenizer. Its answer ends in one of the file's `stops`."""
    if not example.messages or has_images(example.prompt_ids):
        return example
    text = runtime_prompt(server, example)
    prompt, answer = server.tokenize(text, as_prompt=True), example.answer_ids
    if example.answer is not None and prompt != example.prompt_ids:
        whole = server.tokenize(text + example.answer, as_prompt=True)
        # As in training, no token straddles the prompt's end.
        apart = server.tokenize("\n" + example.answer)[len(server.tokenize("\n")) :]
        end = answer[-1] if answer[-1] in stops else stops[0]
        answer = [*(whole[len(prompt) :] if whole[: len(prompt)] == prompt else apart), end]
    return example.model_copy(update={"prompt_ids": prompt, "answer_ids": answer})


def in_parallel(server: Server, work: Callable[[T], R], items: Sequence[T], label: str) -> Iterator[R]:
    """Keeps every slot busy, so that the runtime computes many rows in each pass over the weights."""
    pool = concurrent.futures.ThreadPoolExecutor(server.slots)
    try:
        yield from progress.track(pool.map(work, items), label, len(items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def logprobs(server: Server, prompt: Sequence[int], answer: Sequence[int], count: int = LISTED) -> Logprobs:
    """A grammar of tokens forces the answer, and the server reports the probabilities from before the grammar."""
    found = Logprobs()
    while (at := len(found.answer)) < len(answer):
        run = list(itertools.takewhile(server.can_force, answer[at:-1]))
        reply = server.complete([*prompt, *answer[:at]], len(run) + 1, grammar=server.forcing(run), n_probs=count)
        entries = reply.get("completion_probabilities", [])
        if len(entries) != len(run) + 1 or reply["tokens"][: len(run)] != run:
            raise Refused("it cannot be made to write a held-out answer, so its tokens or weights are damaged")
        found.prompt_tokens = found.prompt_tokens or reply["tokens_evaluated"]
        for token, entry in zip(answer[at:], entries, strict=False):
            listed = {each["id"]: _finite(each["logprob"]) for each in entry["top_logprobs"]}
            own = _finite(entry["logprob"]) if entry["id"] == token else min(listed.values())
            found.top_ids.append(list(listed))
            found.log_probabilities.append(list(listed.values()))
            found.top.append(next(iter(listed)))
            found.answer.append(listed.get(token, own))
    return found


def _finite(value: float | None) -> float:
    if value is None or math.isnan(value):
        raise Refused("its probabilities are NaN: the weights are damaged, or a value overflows")
    return max(value, FLOOR)
