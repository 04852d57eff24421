"""The configs of the working folder, and the files that are dropped on the page."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from tunecast import activity
from tunecast.commands.teach import with_made_rows
from tunecast.config.load import MAX_CONFIG_BYTES, load_config
from tunecast.config.schema import Config
from tunecast.errors import InputError
from tunecast.sources import tables
from tunecast.stages.publish.about import CONFIG
from tunecast.store import output
from tunecast.store.artifacts import Store

UPLOADS = Path("data")
_NAMES_A_MODEL = re.compile(rb'(?m)^(\xef\xbb\xbf)?(model|adapter):|^ ?"(model|adapter)":')


def listed() -> list[str]:
    """Those here or one folder down, and any that a command was given from here. The last used comes first."""
    used: dict[str, float] = {}
    for path in (each for form in ("*.y*ml", "[!.]*/*.y*ml") for each in Path().glob(form) if each.name != CONFIG):
        with contextlib.suppress(OSError):
            if path.stat().st_size <= MAX_CONFIG_BYTES and _NAMES_A_MODEL.search(path.read_bytes()):
                used[str(path)] = path.stat().st_mtime
    for each in (each for each in activity.every() if each.folder == Path.cwd() and each.config.exists()):
        name = os.path.relpath(each.config)
        used[name] = max(used.get(name, 0), each.began)
    return sorted(used, key=lambda name: -used[name])


def _last_run(job: str) -> activity.Activity | None:
    """`teach` publishes nothing, and says nothing of what is published."""
    return activity.latest(Path(job), other_than="teach")


def placed(job: str) -> list[str]:
    """The settings by which the job's last run went to another output folder than its config's."""
    last = _last_run(job)
    given = last.overrides if last and last.folder == Path.cwd() else []
    return [each for each in given if each.startswith(("output=", "name="))]


def as_published(job: str) -> Config:
    return load_config(job, placed(job))


def caveat(job: str) -> str:
    """Why what its output folder holds may not be what the job's last run made."""
    last, folder = _last_run(job), as_published(job).output
    if last:
        if not last.release:
            return "The last run has published nothing, so this is from an earlier one. The Run screen says why."
        if last.release == output.release_in(folder):
            return ""
        return "This is not what the job's last run published. It was restored, or another job has published since."
    for other in (each for each in listed() if each != job):
        with contextlib.suppress(InputError):
            if as_published(other).output == folder:
                return f"No run of this job is known, so this may be from {other}, which has the same output folder."
    return ""


def version(job: str) -> tuple[str, ...]:
    """Changes when the job's rows or settings do, so that what is slow to work out can be kept."""
    config = with_rows(job)
    found = tables.resolve(config.row_sources, "train", Store(), fetch=False)
    return config.model_dump_json(), *(each.file.digest for each in found)


def with_rows(job: str) -> Config:
    return with_made_rows(load_config(job))


def keep(uploads: Sequence[str]) -> Path:
    """Moves them to `data/`, several into one folder, under a name that no file, config or output has."""
    stem, dot, ending = Path(uploads[0]).name.partition(".") if len(uploads) == 1 else ("documents", "", "")
    stem = re.sub(r"[^\w-]+", "-", stem).strip("-") or "rows"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    forms = (f"{UPLOADS}/{{}}", f"{UPLOADS}/{{}}.*", "{}.yaml", "outputs/{}")
    name = next(name for name in names if not any(any(Path().glob(form.format(name))) for form in forms))
    place = UPLOADS / f"{name}{dot}{ending}"
    (place if len(uploads) > 1 else UPLOADS).mkdir(parents=True, exist_ok=True)
    for at, upload in enumerate(map(Path, uploads)):
        target = place / upload.name if len(uploads) > 1 else place
        shutil.move(upload, target.with_name(f"{at}-{target.name}") if target.exists() else target)
    return place
