"""Content hashes. BLAKE3, because SHA-256 on a CPU without SHA instructions is slower than the merge itself."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

from blake3 import blake3

from tunecast.folders import cache_home
from tunecast.store.files import read_json, write_json

REMEMBER_FROM_BYTES = 4_000_000
CLOCK_TICK_NS = 20_000_000


def digest(value: Any) -> str:
    """The hash of a JSON value."""
    return blake3(json.dumps(value, sort_keys=True).encode()).hexdigest(16)


def hash_file(path: Path) -> str:
    hasher = blake3(max_threads=blake3.AUTO)
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest(16)


def file_digest(path: Path) -> str:
    """`hash_file`, remembered for a large file while its size, inode and both of its times stay the same."""
    status = path.stat()
    if status.st_size < REMEMBER_FROM_BYTES:
        return hash_file(path)
    signature = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache_home() / "hashes" / f"{status.st_dev}-{status.st_ino}.json"
    if (known := read_json(memo)) and known["signature"] == signature:
        return str(known["digest"])
    # A write within the same tick of the file system's clock would leave the times unchanged.
    if 0 <= time.time_ns() - status.st_ctime_ns < CLOCK_TICK_NS:
        time.sleep(CLOCK_TICK_NS / 1e9)
    found = hash_file(path)
    write_json(memo, {"signature": signature, "digest": found})
    return found


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
