"""`tunecast verify` and `tunecast repair`, for a GGUF from any source."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tunecast.checks import any_file, metadata, resolve, scores
from tunecast.config.load import HUB_ID
from tunecast.config.quants import QUANTS
from tunecast.config.schema import LlamaCppSettings
from tunecast.engine.worker import Worker
from tunecast.errors import InputError, StageError
from tunecast.llamacpp import header as headers
from tunecast.llamacpp import vocabulary as fields
from tunecast.llamacpp.header import Damaged, Header
from tunecast.llamacpp.toolchain import Runtime
from tunecast.llamacpp.tools import Tools
from tunecast.model import config_files
from tunecast.model.base import Base
from tunecast.results import Figures, FileResult, Findings, Result
from tunecast.sources import models
from tunecast.sources.models import ModelSource
from tunecast.stages.reference import RecordReference
from tunecast.stages.verify import Measured, Standard, Verify
from tunecast.store.artifacts import Store
from tunecast.store.content import Content
from tunecast.store.hashing import sha256
from tunecast.tokenizer import definition
from tunecast.tokenizer.chat import Chat

MOST_FOREIGN_TOKENS = 0.02
MOST_SPARE_ROWS = 1024
REFERENCE_MINUTES = 10


def verify(file: Path, against: str | None) -> Result:
    result = Result(name=file.name)
    try:
        header = headers.read(file)
    except Damaged as error:
        result.add("file", str(error), "")
        return _concluded(result, file)
    if header.get("general.type", "model") != "model":
        raise InputError(f"{file} is a GGUF of the type {header.get('general.type')}, not a model.")
    model = _find(against) if against else None
    chat = Chat(definition.read(model.folder, model.name)) if model and model.folder else None
    result.add("file", None, f"whole, with {len(header.tensors)} tensors")
    with _workbench() as (runtime, folder):
        result.extend(any_file.check_text(header, chat, runtime, folder / "log"))
        if model and model.folder and model.has("config.json") and header.tensors:
            result.extend(metadata.check_rope(header, config_files.pinned(model.folder, 0, "")))
        figures = Figures()
        if not header.tensors or any(check.name == "runtime" for check in result.not_run):
            result.skip(
                "weights", "its vocabulary does not load" if header.tensors else "the file holds a vocabulary only"
            )
        else:
            result.extend(weights := any_file.check_weights(headers.shards(file)[0], header, runtime, folder / "log"))
            if model and model.has_weights() and not (weights.failures or result.failures):
                figures = _compare_probabilities(headers.shards(file)[0], header, model, runtime, folder, result)
            else:
                result.skip("probabilities", "they need --against a model with weights, and the other checks to pass")
    size = sum(part.stat().st_size for part in headers.shards(file))
    result.files = [
        FileResult(path=file, quant=_quant(header), bytes=size, sha256=sha256(file), **figures.model_dump())
    ]
    return _concluded(result, file)


def repair(file: Path, source: str, output: Path) -> Result:
    if output.exists():
        raise InputError(f"{output} is there already. Repair writes a new file, so name one that is not.")
    try:
        header = headers.read(file)
    except Damaged as error:
        raise InputError(f"{error} Repair cannot bring back lost bytes.") from error
    model = _find(source)
    assert model.folder
    found = definition.read(model.folder, model.name)
    chat, rows = Chat(found), header.embedding_rows or len(header.get(fields.TOKENS, ())) or found.size
    _refuse_foreign(header, chat, rows, model.name)
    found.template = found.template or header.get(fields.TEMPLATE)
    kept = header.changed({}, without=("tokenizer.chat_template", fields.EOM, *fields.ROLE_KEYS.values()))
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f".{output.name}.partial")
    try:
        with _workbench() as (runtime, folder):
            mended = resolve.resolve(chat, rows, kept, runtime, folder / "log")
            size_key = f"{header.get('general.architecture')}.vocab_size"
            headers.write(mended.changed({size_key: rows} if size_key in header.fields else {}), draft)
            result = Result(name=output.name)
            result.extend(any_file.check_text(headers.read(draft), chat, runtime, folder / "log"))
            if header.tensors:
                result.extend(any_file.check_weights(draft, mended, runtime, folder / "log"))
        if not result.failures:
            draft.replace(output)
            result.files = [
                FileResult(path=output, quant=_quant(header), bytes=output.stat().st_size, sha256=sha256(output))
            ]
    except OSError as error:
        raise StageError(f"Cannot write {output}: {error.strerror}.") from error
    finally:
        draft.unlink(missing_ok=True)
    return _concluded(result, output)


def _refuse_foreign(header: Header, chat: Chat, rows: int, name: str) -> None:
    size = chat.definition.size
    problem = None
    if size > rows:
        problem = f"it has {size:,} tokens, and the embedding has only {rows:,} rows"
    elif header.get(fields.TOKENS):
        present = len(header.get(fields.TOKENS))
        wrong = [token for token in metadata.differing_tokens(header, chat) if token < present]
        ordinary = [token for token in wrong if token not in chat.added]
        unknown = [
            text for text in header.get(fields.TOKENS)[size:rows] if not text.startswith(("[PAD", "<dummy", "<unused"))
        ]
        if len(ordinary) > MOST_FOREIGN_TOKENS * size:
            problem = f"{len(wrong):,} of its {size:,} tokens differ from the file's"
        elif unknown:
            problem = f"the file has {len(unknown):,} more token(s), such as {unknown[0]!r}, that would be lost"
    elif rows - size > MOST_SPARE_ROWS:
        problem = f"it has {size:,} tokens for {rows:,} embedding rows"
    if problem:
        raise InputError(
            f"The tokenizer of {name} does not belong to these weights: {problem}. Name the one they were trained with."
        )


def _find(name: str) -> ModelSource:
    local = Path(name).expanduser()
    return models.find(str(local.absolute()) if local.exists() or not HUB_ID.fullmatch(name) else name, Store())


@contextlib.contextmanager
def _workbench() -> Iterator[tuple[Runtime, Path]]:
    own = os.environ.get("TUNECAST_LLAMACPP")
    tools = Tools(LlamaCppSettings(folder=Path(own) if own else None))
    tools.install(converter=False)
    with tempfile.TemporaryDirectory(prefix="tunecast-") as folder:
        yield tools.for_checks(), Path(folder)


def _quant(header: Header) -> str:
    from gguf.constants import LlamaFileType

    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    return names.get(header.get("general.file_type"), "unknown")


def _compare_probabilities(
    file: Path, header: Header, model: ModelSource, runtime: Runtime, folder: Path, findings: Findings
) -> Figures:
    weights, log = model.weights(fetch=True), folder / "log"
    rows = header.embedding_rows or 0
    stage = RecordReference(None, Base(weights, "16bit"), rows, weights, None, (), 0, 128, REFERENCE_MINUTES)
    with contextlib.closing(Worker("model", log)) as worker:
        worker.run(stage, folder, log)
    standard = Standard(Content("", folder / "reference.json"), None, weights, 100, 128)
    measured, quant = Measured(), _quant(header)
    Verify(Content("", file), quant, standard, runtime).measure(measured, log)
    verdict = scores.judge(measured.merged, QUANTS.get(quant, QUANTS["Q2_K"]).max_kl, model.name)
    advice = (
        ". These are not that model's weights. For a fine-tune, compare with its merged model or its tokenizer folder."
    )
    findings.add(
        "probabilities",
        None if verdict.checks[0].passed else verdict.checks[0].detail + advice,
        verdict.checks[0].detail,
    )
    return scores.figures(measured.merged)


def _concluded(result: Result, file: Path) -> Result:
    for check in result.checks:
        check.file = file.name
    for skipped in result.not_run:
        skipped.file = file.name
    if result.failures:
        result.fail(f"{file.name} failed {len(result.failures)} check(s):\n{result.failure_text()}")
    return result
