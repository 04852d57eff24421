"""The far side of a store at an fsspec address. Files are kept by hash, so writers cannot mix two artifacts."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunecast.errors import InputError, StageError


class Remote:
    def __init__(self, address: str) -> None:
        import fsspec

        self.address = address
        try:
            self.system, root = fsspec.core.url_to_fs(address, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"TUNECAST_STORE is {address}, which cannot be opened: {error}") from error
        self.root = root.rstrip("/")

    def read_json(self, name: str) -> Any:
        with self._reaching():
            try:
                return json.loads(self.system.cat_file(f"{self.root}/{name}"))
            except (FileNotFoundError, ValueError):
                return None

    def write_json(self, name: str, value: Any) -> None:
        with self._reaching():
            self.system.pipe_file(self._place(name), json.dumps(value).encode())

    def names(self, folder: str) -> list[str]:
        with self._reaching():
            return [found.removeprefix(self.root + "/") for found in self.system.find(f"{self.root}/{folder}")]

    def upload(self, path: Path, digest: str) -> None:
        with self._reaching():
            self.system.put_file(str(path), self._place(f"blobs/{digest}"))

    def download(self, digest: str, path: Path) -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
        with self._reaching():
            try:
                self.system.get_file(f"{self.root}/blobs/{digest}", str(draft))
                draft.replace(path)
            except FileNotFoundError:
                return False
            finally:
                draft.unlink(missing_ok=True)
        return True

    def _place(self, name: str) -> str:
        place = f"{self.root}/{name}"
        if "s3" not in self.system.protocol:
            self.system.makedirs(place.rpartition("/")[0], exist_ok=True)
        return place

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each fsspec back end raises classes of its own
            raise StageError(f"Cannot use the store at {self.address}: {error}") from error
