"""Tells when a failure was a full disk, which libraries and programs each report in their own way, or not at all."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tunecast.errors import InputError, StageError

FULL_UNDER = 2**16
"""Free bytes."""


def explain(error: Exception, folders: Sequence[Path]) -> None:
    """Raises the true cause if a disk that holds one of `folders`, or the temporary files, is full."""
    places = [*folders, Path(tempfile.gettempdir())]
    free = {each: shutil.disk_usage(next(filter(Path.exists, (each, *each.parents)))).free for each in places}
    full = next((each for each in places if free[each] < FULL_UNDER), None)
    said = re.search("No space left on device|Disk quota exceeded", str(error))
    if (full or said) and not isinstance(error, InputError):
        raise StageError(
            f"No space left on the disk that holds {full or min(folders, key=free.__getitem__)}. Free some, for "
            "example with `tunecast cache gc`, and run the same command again. Finished work is kept."
        ) from error
