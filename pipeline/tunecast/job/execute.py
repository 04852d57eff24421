"""Runs the job to a result. A failure becomes a result too, with a report and the stages that were not reached."""

import contextlib
from collections.abc import Sequence

from tunecast import progress
from tunecast.config.load import ConfigSource
from tunecast.config.quants import AUTO
from tunecast.config.schema import Config
from tunecast.engine.runner import Mode, Reached, Rebuilt, Runner, WorkToDo, Wrap, call_directly
from tunecast.engine.stage import ORDER
from tunecast.errors import InputError, TunecastError
from tunecast.job import steps
from tunecast.job.choosing import NotMeasured
from tunecast.job.recorded import open_config
from tunecast.llamacpp.tools import Tools
from tunecast.report import page
from tunecast.results import Result, StageResult
from tunecast.store import files
from tunecast.store.artifacts import Store


def execute(
    source: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    mode: Mode = "run",
    may_train: bool = True,
    redo: str | None = None,
    until: str | None = None,
    wrap: Wrap = call_directly,
) -> Result:
    result, config, finished = Result(), None, False
    try:
        _check_stage_names(redo, until, may_train)
        store = Store()
        config, adapter_id = open_config(source, overrides, store)
        tools = Tools(config.llamacpp)
        run = Runner(store, mode, may_train and not adapter_id, redo, until, wrap)
        run.before_work, result = tools.install, run.result
        result.name = config.name
        with contextlib.closing(tools), contextlib.closing(run), contextlib.ExitStack() as held:
            if not run.planning:
                held.enter_context(store.in_use())
            _walk(config, run, tools, adapter_id)
        finished = True
    except NotMeasured:
        pass
    except WorkToDo:
        result.stages = [StageResult(name="publish", status="pending")]
    except TunecastError as error:
        if error.exit_status:
            result.fail(str(error), error.exit_status)
        else:
            progress.say(str(error))
    except OSError as error:
        result.fail(f"{error.filename or 'The store'}: {error.strerror or error}. Finished stages are kept.")
    if config:
        if not finished:
            _add_unreached(result, config, until)
        result.stages.sort(key=lambda stage: ORDER.index(stage.name if stage.name in ORDER else "verify"))
        if not result.ok and mode == "run" and result.exit_status == 1:
            with contextlib.suppress(OSError), files.lock(folder := store.root / "reports" / config.name):
                result.report = page.write(result, folder)
    return result


def _walk(config: Config, run: Runner, tools: Tools, adapter_id: str | None) -> None:
    while True:
        try:
            return steps.job(config, run, tools, adapter_id)
        except Reached:
            return None
        except Rebuilt:
            run.result.checks, run.result.not_run, run.result.files = [], [], []


def _check_stage_names(redo: str | None, until: str | None, may_train: bool) -> None:
    for name in filter(None, (redo, until)):
        if name not in ORDER:
            raise InputError(f"{name} is not a stage. The stages are: {', '.join(ORDER)}.")
    if redo == "train" and not may_train:
        raise InputError("`export` never trains. Use `tunecast run CONFIG --redo train`.")


def _add_unreached(result: Result, config: Config, until: str | None) -> None:
    quants = config.export.quants
    left_out = {"adapter" if not config.adapter else "train", "imatrix"}
    optional = {
        "choose": AUTO in quants,
        "lora": config.export.lora,
        "gate": config.gate,
        "data": config.data.train,
    }
    left_out |= {name for name, wanted in optional.items() if not wanted}
    seen = {(stage.name, stage.quant) for stage in result.stages}
    chosen = [quant for _, quant in seen if quant and quant not in quants]
    for name in ORDER[: ORDER.index(until or "publish") + 1]:
        each = [quant if quant != AUTO else (chosen or [AUTO])[0] for quant in quants]
        for quant in each if name in ("quantize", "stamp", "verify", "gate") else [None]:
            if name not in left_out and (name, quant) not in seen:
                result.stages.append(StageResult(name=name, quant=quant, status="pending", reason="not reached"))
