"""The stages that run a model or a file on an eval set, and score its answers. Steps use them through `candidates`."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecast.engine import Facts, Stage
from tunecast.evaluation.answers import ANSWERS, DRAFT, Answer, Query, read_answers, write_answers
from tunecast.evaluation.eval_set import EvalSet
from tunecast.evaluation.evaluate import Backend, evaluate
from tunecast.evaluation.in_llamacpp import ServerBackend, as_served
from tunecast.evaluation.reference import REFERENCE, Reference
from tunecast.evaluation.score import score
from tunecast.evaluation.scorers import Scorer
from tunecast.evaluation.task import GRAMMAR, SCHEMA
from tunecast.llamacpp import header as headers
from tunecast.llamacpp import vocabulary as fields
from tunecast.llamacpp.server import Gguf, Server
from tunecast.model.base import Model
from tunecast.store import files
from tunecast.store.content import Content, unkeyed
from tunecast.tokenizer.chat import Chat

SCORES = "scores.json"


class EvalFacts(Facts):
    out_of_time: bool = False
    by_layer: bool = False


def stop_tokens(chat: Chat, in_rows: Sequence[int]) -> list[int]:
    """Return the tokens that end an answer: end of turn, EOS, and `in_rows`, which end the rows' own answers."""
    ends = [chat.end_of_turn_id if chat.definition.template else None, chat.definition.role_id("eos_token")]
    return list(dict.fromkeys(token for token in [*ends, *in_rows] if token is not None))


@dataclass(frozen=True)
class Evaluate:
    """The base of the stages that write `answers.jsonl.gz`. Answers are saved as they come, so a stage can resume."""

    eval_set: EvalSet
    _: dataclasses.KW_ONLY
    drafts: Path = unkeyed()

    def answer(self, backend: Backend, queries: list[Query], known: list[Answer], draft: Path, out: Path) -> None:
        """Write an answer for each query into `out`. The folder `draft` holds the progress until then."""
        known += read_answers(draft / DRAFT)
        draft.mkdir(parents=True, exist_ok=True)
        with (draft / DRAFT).open("a", buffering=1, encoding="utf-8") as file:
            answers = evaluate(backend, queries, known, lambda answer: file.write(f"\n{answer.model_dump_json()}"))
        write_answers(out / ANSWERS, answers)
        files.remove(draft)


class EvaluateModel(Evaluate, Stage[EvalFacts]):
    """Gets a model's answers in PyTorch, for at most `minutes`."""

    kind = "answers"
    title = "Scoring the model"
    worker = "model"

    model: Model
    minutes: float
    reference: Content | None
    device: str = unkeyed()
    resumes: Content | None = None
    """The answers of the attempt before this one, which ran out of time."""
    attempt: int | None = None

    def run(self, out: Path, log: Path) -> EvalFacts:
        from tunecast.evaluation.in_torch import TorchBackend

        chat, known = self.eval_set.chat, []
        if self.reference:
            known = [
                row.answer(bool(self.model.tuning)) for row in Reference.load(self.reference.path / REFERENCE).rows
            ]
            known += read_answers(self.reference.path / ANSWERS) if self.model.tuning else []
        known += read_answers(self.resumes.path) if self.resumes else []
        stops = stop_tokens(chat, self.eval_set.stops)
        backend = TorchBackend(self.model, self.device, stops, chat.decode, self.minutes, self.eval_set.shared_ids())
        self.answer(backend, self.eval_set.queries(self.eval_set.examples(), chat), known, self.drafts / self.id, out)
        return EvalFacts(out_of_time=backend.out_of_time, by_layer=backend.slow)


class EvaluateOriginal(EvaluateModel):
    """The same for the original model, whose answers all trainings on it share."""

    kind = "original"
    title = "Scoring the original model"


class EvaluateFile(Evaluate, Stage[EvalFacts]):
    """Gets a GGUF's answers in llama-server, which starts only if an answer is missing."""

    kind = "file-answers"
    title = "Scoring the GGUF"

    gguf: Gguf
    own_template: bool
    label: str = unkeyed()
    schema: Content | None = None
    """The folder with the grammar that constrains the answers to the labels or the schema, as in `host`."""
    unconstrained: tuple[Path, ...] = unkeyed(default=())
    constrained: tuple[Path, ...] = unkeyed(default=())
    """The same file's earlier answers, without a grammar and with this one."""

    def run(self, out: Path, log: Path) -> EvalFacts:
        chat, examples = self.eval_set.chat, self.eval_set.examples()
        queries = self.eval_set.queries(examples, chat)
        longest = max(
            (len(query.example.prompt_ids) + max(len(query.target_ids), query.limit) for query in queries), default=0
        )
        with contextlib.ExitStack() as running:

            @functools.cache
            def server() -> Server:
                context = 2 * longest + 64 if self.own_template else longest
                options = ["--grammar-file", self.schema.path / GRAMMAR] if self.schema else []
                return running.enter_context(self.gguf.serve(log, context, len(queries), *options))

            stops = stop_tokens(chat, self.eval_set.stops)
            if self.own_template:
                header = headers.read(self.gguf.file.path)
                tokens = header.get(fields.TOKENS)
                shared_stops = [
                    token for token in stops if tokens[token : token + 1] == [chat.definition.tokens[token]]
                ]
                stops = [header.get(fields.EOT, header.get(fields.EOS)), *shared_stops]
                queries = self.eval_set.queries([as_served(server(), example, stops) for example in examples], chat)
            backend = ServerBackend(server, stops, server().text if self.own_template else chat.decode, self.label)
            self.answer(backend, queries, self._known_answers(), self.drafts / self.id, out)
        return EvalFacts()

    def _known_answers(self) -> list[Answer]:
        """Return the earlier answers that still hold. A grammar leaves an answer that is one of its labels as it is."""
        answers = read_answers(*self.unconstrained)
        if not self.schema:
            return answers
        labels = set((files.read_json(self.schema.path / SCHEMA) or {}).get("enum", ()))
        valid = [answer for answer in answers if answer.stopped and (answer.text or "").strip() in labels]
        return valid + read_answers(*self.constrained)


class Score(Stage[Facts]):
    """Writes `scores.json`. It is a cached stage, since a user's metric may be costly."""

    kind = "scores"
    title = "Computing the metrics"
    revision = 2
    light = True

    eval_set: EvalSet
    task: Content | None
    """The same as `eval_set.task`, which is unkeyed because scores depend on it and answers do not."""
    metrics: tuple[Scorer, ...]
    answers: Content
    reference: Content | None
    base: Content | None

    def run(self, out: Path, log: Path) -> Facts:
        answers, *others = (
            read_answers(content.path) if content else [] for content in (self.answers, self.reference, self.base)
        )
        scores = score(self.eval_set, answers, self.metrics, *others)
        (out / SCORES).write_text(scores.model_dump_json(exclude_defaults=True), encoding="utf-8")
        return Facts()
