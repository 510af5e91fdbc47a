"""Files in a folder or under an S3 prefix. Every write is atomic, and durable once it returns."""

from __future__ import annotations

import errno
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from featurestore.errors import FeatureStoreError, InputError

STAGING = "staging"


class Storage(ABC):
    """Keys are `/`-separated paths below the store's root."""

    url: str

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """The file's content, or None if there is no such file."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is free. Of any number of racing callers, exactly one gets True."""

    @abstractmethod
    def children(self, prefix: str) -> list[str]:
        """Names directly below a prefix."""

    @abstractmethod
    def sizes(self, prefix: str) -> dict[str, int]:
        """Every key below a prefix, with its size in bytes."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a file, or everything below a prefix."""


def connect(location: str | os.PathLike[str]) -> Storage:
    url = os.fspath(location)
    if url.startswith("s3://"):
        return S3(url)
    if "://" in url:
        raise InputError(f"{url} is not a kind of store that can be used here. Give a folder or s3://….")
    return Folder(Path(url).expanduser().absolute())


def flush(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder(Storage):
    """A local or mounted folder. Not obstore's, whose writes are never flushed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def get(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def put(self, key: str, data: bytes) -> None:
        with self._written(key, data) as temporary:
            os.replace(temporary, self.root / key)

    def create(self, key: str, data: bytes) -> bool:
        with self._written(key, data) as temporary:
            try:
                os.link(temporary, self.root / key)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                raise InputError(
                    f"{self.root} is on a file system without hard links, which atomic commits need. "
                    "Write to a local disk, NFS or s3://, and copy the finished store there."
                ) from error
        return True

    def scratch(self) -> Path:
        """A fresh name on the store's own file system, where `gc` will find it if its writer dies."""
        self._make(self.root / STAGING)
        return self.root / STAGING / f"{uuid.uuid4().hex}.tmp"

    @contextmanager
    def _written(self, key: str, data: bytes) -> Iterator[Path]:
        temporary = self.scratch()
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            self._make((self.root / key).parent)
            yield temporary
            flush((self.root / key).parent)
        finally:
            temporary.unlink(missing_ok=True)

    def _make(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make(folder.parent)
            folder.mkdir(exist_ok=True)
            flush(folder.parent)

    def children(self, prefix: str) -> list[str]:
        try:
            return sorted(os.listdir(self.root / prefix))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, prefix: str) -> dict[str, int]:
        found: dict[str, int] = {}
        if (self.root / prefix).is_symlink():
            return found
        for folder, _, names in os.walk(self.root / prefix):
            below = Path(folder).relative_to(self.root).as_posix()
            for name in names:
                with suppress(FileNotFoundError):
                    found[f"{below}/{name}"] = os.lstat(f"{folder}/{name}").st_size
        return found

    def delete(self, key: str) -> None:
        path = self.root / key
        if not path.parent.resolve().is_relative_to(self.root.resolve()) or path.name == "..":
            raise InputError(f"{key} leads outside the store, so it was not deleted. Remove it by hand.")
        if path.is_dir() and not path.is_symlink():
            with suppress(FileNotFoundError):
                shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


class S3(Storage):
    """An S3 prefix. Endpoint, region and credentials come from the usual AWS_* variables."""

    def __init__(self, url: str) -> None:
        from obstore.store import S3Store

        self.url = url.rstrip("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT") or ""
        with self._explained():
            self._bucket = S3Store.from_url(
                self.url,
                client_options={"allow_http": endpoint.startswith("http://")},
                retry_config={"max_retries": 8, "retry_timeout": timedelta(minutes=2)},
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            raise FeatureStoreError(
                f"S3 refused or did not answer: {str(error).splitlines()[0]}. Check that the bucket exists, "
                "and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            ) from error

    def get(self, key: str) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError):
            return bytes(self._bucket.get(key).bytes())
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._explained():
            self._bucket.put(key, data)

    def create(self, key: str, data: bytes) -> bool:
        from obstore.exceptions import AlreadyExistsError

        with self._explained():
            try:
                self._bucket.put(key, data, mode="create")
            except AlreadyExistsError:
                # A retry whose first attempt landed unacknowledged collides with its own write.
                return self.get(key) == data
        return True

    def children(self, prefix: str) -> list[str]:
        with self._explained():
            found = self._bucket.list_with_delimiter(prefix or None)
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def sizes(self, prefix: str) -> dict[str, int]:
        with self._explained():
            return {item["path"]: item["size"] for page in self._bucket.list(prefix) for item in page}

    def delete(self, key: str) -> None:
        keys = [key, *self.sizes(key)]
        with self._explained(), suppress(FileNotFoundError):
            self._bucket.delete(keys)
