"""Goes on training the same adapter: on more rows, on preferences, or for a reward. Each phase is precious."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecast.checks.metrics import NEEDS_NO_ANSWER
from tunecast.config.phases import Phase
from tunecast.config.schema import Config
from tunecast.config.sections import Machine, Recipe
from tunecast.data.encode import read_examples
from tunecast.data.packed import Tokens
from tunecast.data.preferences import Judging
from tunecast.engine.run import Run
from tunecast.engine.stage import Keep, Made, Stage
from tunecast.engine.step import step
from tunecast.errors import InputError
from tunecast.model.base import Base
from tunecast.sources import tables
from tunecast.stages import recorded, resources
from tunecast.stages.data import CURVE_ROWS, Data, PrepareData
from tunecast.stages.phase.objective import Objective, reward_of
from tunecast.stages.phase.rows import ITEMS, PreparePhase, columns_of
from tunecast.stages.rounding import refuse_to_erase
from tunecast.stages.source import NO_ADAPTER, Source
from tunecast.stages.tokenizer import Tokenizer
from tunecast.stages.train import TrainFacts, carry_out
from tunecast.stages.train.job import Job
from tunecast.stages.values import Rehearsal, Tuned
from tunecast.store import files
from tunecast.store.content import UNKNOWN, Content, unkeyed

ROWS_TO_TRY = 3


@dataclass(frozen=True)
class Turn:
    """A phase at its place in the job."""

    number: int
    """From 1."""
    settings: Phase


@dataclass(frozen=True)
class Prepared:
    data: Data
    dataset: list[str]
    """The hashes of its files."""


def turns(config: Config) -> list[Turn]:
    return [Turn(number, each) for number, each in enumerate(config.phases, 1)]


@step("data")
def prepare_phase(run: Run, turn: Turn, source: Source, tokenizer: Tokenizer) -> Prepared:
    phase, config, dataset = turn.settings, run.config, list[str]()
    try:
        if run.request.adapter_id:
            raise tables.MissingData(NO_ADAPTER)
        train, held_out = (
            tables.resolve(*each, run.store, run.works) for each in ((phase.data, "train"), (phase.eval, "test"))
        )
    except tables.MissingData:
        if run.request.may_train or not (record := recorded.find_phase(run, turn.number, None)):
            raise
        run.tell(
            f"Phase {turn.number} takes the rows that {record.name} read on {record.created[:10]}, from the store."
        )
        return Prepared(run.adopt(PrepareData, record.artifacts[f"rows {turn.number}"]), dataset)
    holdout = None if held_out else config.data.holdout if phase.holdout is None else phase.holdout
    shared = tokenizer.part("tokenizer"), train, held_out, columns_of(config, phase, train)
    limits = holdout, phase.max_length or config.train.max_length, config.data.bad_rows == "stop"
    if phase.method == "sft":
        data = run.obtain(PrepareData(*shared, *limits, config.train.train_on_prompt))
    else:
        judging = Judging(phase.chosen, phase.rejected, phase.label)
        data = run.obtain(PreparePhase(shared[0], phase.method, *shared[1:], judging, *limits))
    _try_reward(turn, data)
    return Prepared(data, [each.file.digest for each in train])


def _try_reward(turn: Turn, data: Data) -> None:
    if not (reward := reward_of(turn.settings)):
        return
    rows = read_examples(data.path / "train" / ITEMS, ROWS_TO_TRY)
    if not (reward.script or reward.name in NEEDS_NO_ANSWER or any(each.answer for each in rows)):
        raise InputError(
            f"Phase {turn.number}'s reward, {reward.name}, needs an answer in each row, and they have none."
        )
    score = reward.scorer(f"a prompt of phase {turn.number}")
    for row in rows:
        for answer in ("", row.answer or "A first try."):
            score(answer, row)


@step(when=lambda config: config.phases)
def rows_to_check_on(run: Run, phases: Sequence[Prepared]) -> Data:
    """For a job with no rows but its phases': the last that has answers to match, or else the last."""
    return ([each.data for each in phases if each.data.facts.answers] or [phases[-1].data])[-1]


@step(when=lambda config: config.phases and not (config.adapter or config.data.train))
def begin(run: Run, source: Source, tokenizer: Tokenizer, rehearsal: Rehearsal) -> Tuned:
    """The base alone, for a first phase to put its LoRA on."""
    sizes = rehearsal.architecture.facts
    if run.works and source.model.weights(fetch=False).digest == UNKNOWN and not recorded.find_phase(run, 1, None):
        resources.check_disk(run.config, run.store, sizes, to_download=True)
        resources.check_memory(run.config, sizes)
    return Tuned(
        source, source.base(run), tokenizer.part("tokenizer"), rehearsal.architecture, tokenizer.facts.embedding_rows
    )


@step("phase")
def train_further(run: Run, turn: Turn, rows: Prepared, tuned: Tuned, tokenizer: Tokenizer) -> Tuned:
    config, data, settings = run.config, rows.data, turn.settings.over(run.config.train)
    stage = TrainPhase(
        samples=data.part("train"),
        base=tuned.base,
        rows=tuned.embedding_rows,
        start=tuned.adapter,
        new_tokens=tokenizer.part("new_tokens.json"),
        settings=settings.recipe(),
        objective=Objective.of(turn.settings, data.facts.stops),
        micro_batch=settings.batch_size,
        machine=settings.machine(),
        name=f"{config.name}-phase-{turn.number}",
        tokenizer=tuned.tokenizer,
        held_out=data.part("held_out.jsonl"),
        checkpoints=run.store.root / "checkpoints",
    )

    def prepare() -> None:
        resources.check_memory(config, tuned.architecture.facts)
        if not tuned.adapter:
            refuse_to_erase(run, tuned.source, tuned.architecture)

    if run.request.may_train:
        run.before(stage, prepare)
        made = run.obtain(stage)
    else:
        made = _stored(run, turn, rows, stage)
    run.store.drop_checkpoints(made)
    record = (
        recorded.after_phase(run, turn.number, tuned.record, rows.dataset, tokenizer, data, made)
        if rows.dataset
        else None
    )
    return dataclasses.replace(tuned, made=made, record=record, before=tuned)


def _stored(run: Run, turn: Turn, rows: Prepared, stage: "TrainPhase") -> Made[TrainFacts]:
    """For `export`: the stage's own artifact or, when its key leads to none, that of the recorded run."""
    if run.request.redo == "phase":
        raise InputError("`export` never trains. Use `tunecast run CONFIG --redo phase`.")
    if stage.base.weights.digest == UNKNOWN or (run.has(stage) and not run.request.adapter_id):
        return run.obtain(stage)
    record = recorded.find_phase(run, turn.number, rows.dataset or None)
    found = run.store.find(record.artifacts[f"phase {turn.number}"]) if record else None
    deciding = [name for name in stage.inputs if name.startswith(("base.", "start", "objective."))]
    if found and all(found.manifest.inputs.get(name) == stage.inputs[name] for name in deciding):
        return run.adopt(TrainPhase, found.manifest.id)
    raise InputError(
        f"The store has no phase {turn.number} for this config, and `export` never trains. Use `tunecast run`."
    )


@dataclass(frozen=True)
class TrainPhase(Stage[TrainFacts]):
    """Makes what `Train` makes."""

    kind = "phase"
    keep = Keep.PRECIOUS
    trains = True
    worker = "model"

    samples: Content
    base: Base
    rows: int
    start: Content | None
    new_tokens: Content
    settings: Recipe
    objective: Objective
    micro_batch: int = unkeyed()
    machine: Machine = unkeyed()
    name: str = unkeyed()
    tokenizer: Content = unkeyed()
    held_out: Content = unkeyed()
    checkpoints: Path = unkeyed()

    def run(self, out: Path, log: Path) -> TrainFacts:
        plain = self.objective.method == "sft"
        examples = read_examples(self.held_out.path, CURVE_ROWS) if plain else []
        job = Job(
            name=self.name,
            base=self.base,
            rows=self.rows,
            samples=self.samples.path,
            held_out=[Tokens.of(example.prompt_ids, example.answer_ids) for example in examples],
            new_tokens={int(token): pieces for token, pieces in files.read_json(self.new_tokens.path).items()},
            markers=files.read_json(self.samples.path / "markers.json"),
            tokenizer=self.tokenizer.path,
            recipe=self.settings.in_passes_of(self.micro_batch),
            machine=self.machine,
            checkpoints=self.checkpoints / self.id.partition("/")[2],
            start=self.start.path if self.start else None,
            objective=None if plain else self.objective,
        )
        return carry_out(job, out, log)
