"""Takes a stage, and returns its artifact: from the store when it is there, by running the stage otherwise."""

import contextlib
import errno
import time
import traceback
from collections.abc import Callable
from typing import Literal

from tunecast import progress
from tunecast.engine import reasons
from tunecast.engine.stage import ORDER, Facts, Stage, version
from tunecast.engine.worker import Worker
from tunecast.errors import StageError, TunecastError
from tunecast.results import Result, StageResult
from tunecast.store import files
from tunecast.store.artifacts import Artifact, Manifest, Store
from tunecast.store.content import UNKNOWN, contents

Mode = Literal["run", "plan", "check"]
"""`check` is a run that stops with `WorkToDo` at the first stage that is not cached."""
Wrap = Callable[[str, Callable[[], bool]], None]
"""Calls a stage's work, which returns whether it was cached. The flows pass one that makes it a Prefect task."""

RECORDED_LIBRARIES = ("tunecast", "torch", "transformers", "tokenizers", "peft", "trl", "bitsandbytes")


class Reached(Exception):
    """The job has come to the stage after the last one that was asked for."""


class WorkToDo(Exception):
    """A stage is not cached, and the mode allows no work."""


class Rebuilt(Exception):
    """Freed files came back with other bytes, so the keys made from them are out of date."""


def call_directly(label: str, work: Callable[[], bool]) -> None:
    work()


class Runner:
    isolate = True
    """Whether heavy stages get a child process."""

    def __init__(self, store: Store, mode: Mode, may_train: bool, redo: str | None, until: str | None, wrap: Wrap):
        self.store, self.mode, self.may_train = store, mode, may_train
        self.redo, self.until, self.wrap = redo, until, wrap
        self.adopted: list[str] = []
        self.result = Result()
        self.used: dict[str, tuple[Stage, str, str | None]] = {}
        self.before_work: Callable[[], None] = lambda: None
        """Called before any stage really runs."""
        self._fresh: set[str] = set()
        self._worker: Worker | None = None

    @property
    def planning(self) -> bool:
        return self.mode == "plan"

    def step(self, stage: Stage, name: str | None = None, quant: str | None = None, early: bool = False) -> Artifact:
        """`name` and `quant` say which entry of the report it belongs to. An `early` one may run out of order."""
        name = name or stage.kind
        if not early:
            self.reach(name)
        self.used[stage.id] = stage, name, quant
        found = (
            self._foresee(stage, name, quant) if self.planning else self._obtain(stage, name, quant, not stage.scratch)
        )
        for warning in found.facts.get("warnings", ()):
            if stage.id in self._fresh and warning not in self.result.warnings:
                progress.say(f"  Warning: {warning}")
            self.result.warn(warning)
        return found

    def adopt(self, artifact_id: str, name: str) -> Artifact:
        """Use an artifact that a run record names, in place of a stage."""
        self.reach(name)
        found = self.store.find(artifact_id)
        if found is None or (damage := self.store.damage(found)):
            raise StageError(
                f"The recorded {name} artifact {artifact_id} is damaged: {damage if found else 'it is gone'}."
            )
        self.wrap(name, lambda: True)
        self.note(StageResult(name=name, status="cached", reason="from the run record", path=found.path))
        self.adopted.append(artifact_id)
        return found

    def reach(self, name: str) -> None:
        if self.until and name in ORDER and ORDER.index(name) > ORDER.index(self.until):
            raise Reached

    def about_to_work(self) -> None:
        if self.mode == "check":
            raise WorkToDo

    def has(self, stage: Stage) -> bool:
        return self.store.find(stage.id) is not None

    def need(self, artifact: Artifact) -> None:
        """Make sure that a scratch artifact's files are there, for a reader that is not a stage."""
        self._restore(artifact.manifest.id)

    def note(self, entry: StageResult) -> None:
        """Add to the report. Steps that share a name show as one stage, with the most eventful status."""
        for known in self.result.stages:
            if known.label == entry.label:
                known.seconds += entry.seconds
                if known.status == "cached" or entry.status == "failed":
                    known.status, known.reason = entry.status, entry.reason
                return
        self.result.stages.append(entry)

    def close(self) -> None:
        worker, self._worker = self._worker, None
        progress.close_bars()
        if worker:
            worker.close()

    def _lookup(self, stage: Stage, name: str, need_files: bool) -> tuple[Artifact | None, str]:
        """The usable artifact, or why there is none."""
        if name == self.redo and stage.id not in self._fresh:
            return None, "asked for with --redo"
        found = self.store.find(stage.id)
        damage = self.store.damage(found) if found and need_files else None
        if not found and self.store.payload(stage.id, scratch=False).exists():
            damage = "manifest.json is missing or has changed"
        if damage and stage.kind == "train":
            raise StageError(
                f"The adapter in {self.store.home(stage.id)} is damaged: {damage}. Put the file back from a "
                "backup or from an output folder's adapter/, or train again with `tunecast run CONFIG --redo train`."
            )
        if damage:
            return None, "its scratch files are gone, and a later stage needs them" if stage.scratch else damage
        if found:
            return found, ""
        return None, reasons.reason(stage.inputs, reasons.nearest(stage.inputs, self.store.all(stage.kind)))

    def _foresee(self, stage: Stage, name: str, quant: str | None, need_files: bool = False) -> Artifact:
        stand_in = Artifact(Manifest(kind=stage.kind, key=stage.id.partition("/")[2]), self.store.scratch)
        if f"#{UNKNOWN}" in stage.inputs.values():
            sources = [self.used[part.origin][1] for part in contents(stage) if part.digest == UNKNOWN and part.origin]
            reason = f"follows {max(sources, key=ORDER.index)}" if sources else "follows an earlier stage or a download"
            self.note(StageResult(name=name, quant=quant, status="pending", reason=reason))
            return stand_in
        found, reason = self._lookup(stage, name, need_files or not stage.scratch)
        if found:
            self.note(StageResult(name=name, quant=quant, status="cached", path=found.path))
            return found
        self.note(StageResult(name=name, quant=quant, status="pending", reason=reason))
        for part in contents(stage):
            if part.origin in self.used and self.used[part.origin][0].scratch:
                self._foresee(*self.used[part.origin], need_files=True)
        # A stage that runs again only for a library's sake is expected to give the same bytes.
        earlier = reasons.nearest(stage.inputs, self.store.all(stage.kind))
        changes = reasons.changed(earlier.manifest.inputs, stage.inputs) if earlier else []
        same = earlier and stage.kind != "train" and all(change.startswith("library.") for change in changes)
        return earlier if earlier and same else stand_in

    def _obtain(self, stage: Stage, name: str, quant: str | None, need_files: bool) -> Artifact:
        entry = StageResult(name=name, quant=quant, status="failed")
        made: list[Artifact] = []

        def work() -> bool:
            found, entry.reason = self._lookup(stage, name, need_files)
            entry.status = "cached" if found else "failed"
            made.append(found or self._make(stage, entry, need_files))
            return entry.status == "cached"

        try:
            if self._lookup(stage, name, need_files)[0] is None:
                entry.status = "pending"
                self.about_to_work()
                for part in contents(stage):
                    self._restore(part.origin)
                entry.status = "failed"
            self.wrap(_title(stage, entry), work)
        except TunecastError as error:
            entry.reason = str(error).splitlines()[0] if entry.status == "failed" else "not reached"
            self.note(entry)
            raise
        entry.path = made[0].path
        self.note(entry)
        return made[0]

    def _restore(self, artifact_id: str | None) -> None:
        if artifact_id not in self.used or not self.used[artifact_id][0].scratch:
            return
        before = self.store.find(artifact_id)
        if before and self.store.damage(before):
            after = self._obtain(*self.used[artifact_id], need_files=True)
            if after.manifest.outputs != before.manifest.outputs:
                raise Rebuilt

    def _make(self, stage: Stage, entry: StageResult, need_files: bool) -> Artifact:
        self.before_work()
        home = self.store.home(stage.id)
        with contextlib.ExitStack() as locks:
            locks.enter_context(files.lock(home, waiting=f"{entry.label}: waiting for another run that is doing it"))
            if found := self._lookup(stage, entry.name, need_files)[0]:
                entry.status, entry.reason = "cached", ""
                return found
            for origin in {part.origin for part in contents(stage) if part.origin in self.used}:
                if self.used[origin][0].scratch:
                    locks.enter_context(files.lock(self.store.home(origin), shared=True))
            progress.say(f"{_title(stage, entry)}: {entry.reason}")
            began = time.monotonic()
            try:
                facts = self._execute(stage, entry.label)
            finally:
                entry.seconds = round(time.monotonic() - began, 2)
            kind, key = stage.id.split("/")
            manifest = Manifest(kind=kind, key=key, scratch=stage.scratch, inputs=stage.inputs, facts=facts)
            manifest.versions = {library: version(library) for library in RECORDED_LIBRARIES}
            manifest.seconds = entry.seconds
            made = self.store.commit(manifest)
        self._fresh.add(stage.id)
        entry.status, entry.seconds = "ran", round(time.monotonic() - began, 2)
        return made

    def _execute(self, stage: Stage, label: str) -> Facts:
        log = self.store.log(stage.id)
        log.write_text("")
        if self._worker and stage.worker != self._worker.name and not stage.light:
            self.close()
        target = self.store.payload(stage.id, stage.scratch)
        if stage.scratch:
            files.remove(target)
        try:
            with files.building(target) as out:
                try:
                    if not (stage.worker and self.isolate):
                        return stage.run(out, log)
                    self._worker = self._worker or Worker(stage.worker, log)
                    return self._worker.run(stage, out, log)
                except BaseException:
                    self.close()
                    raise
        except TunecastError as error:
            if error.exit_status != 1:
                raise
            raise type(error)(f"{label} failed. {error}\nLog: {log}") from error
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StageError(
                    f"{label} failed: no space left on the disk that holds {target.parent}. Free some, for example "
                    "with `tunecast cache gc`, and run the same command again. Finished stages are kept."
                ) from error
            log.write_text(log.read_text(errors="replace") + traceback.format_exc())
            raise StageError(f"{label} failed. {type(error).__name__}: {error}\nLog: {log}") from error
        finally:
            progress.close_bars()


def _title(stage: Stage, entry: StageResult) -> str:
    return entry.label if entry.name == stage.kind else f"{entry.label} ({stage.kind})"
