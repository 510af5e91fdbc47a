"""Files in a folder or under an S3 prefix. Every write is atomic, and durable once it returns."""

import errno
import os
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from featurestore.errors import ConflictError, FeatureStoreError, InputError

STAGING = "staging"
_RETRIES = 8


class Storage(ABC):
    """Keys are `/`-separated paths below the store's root."""

    url: str

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """The file's content, or None if there is no such file."""

    def put(self, key: str, data: bytes) -> None:
        self._write(key, data, "overwrite")

    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is free. Of any number of racing callers, exactly one gets True."""
        return self._write(key, data, "create")

    @abstractmethod
    def _write(self, key: str, data: bytes, mode: Literal["create", "overwrite"]) -> bool: ...

    @abstractmethod
    def children(self, prefix: str) -> list[str]:
        """Names directly below a prefix, in order."""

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

    def _link(self, temporary: Path, path: Path) -> bool:
        try:
            os.link(temporary, path)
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

    def _write(self, key: str, data: bytes, mode: Literal["create", "overwrite"]) -> bool:
        if os.name == "nt":
            raise InputError(
                "Windows cannot flush a folder, which a safe commit needs. Write the store from WSL."
            )
        path, place = self.root / key, self._link if mode == "create" else os.replace
        for _ in range(_RETRIES):
            temporary = self.scratch()
            try:
                with temporary.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                self._make(path.parent)
                is_placed = place(temporary, path)
                flush(path.parent)
                return bool(is_placed)
            except FileNotFoundError:  # `gc --unfinished` took the scratch file or the folder
                continue
            finally:
                temporary.unlink(missing_ok=True)
        raise ConflictError(
            f"{path} was deleted each time that it was written, probably by `gc --unfinished`. When that has "
            "ended, run the same command again."
        )

    def _make(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make(folder.parent)
            try:
                folder.mkdir()
            except FileExistsError:  # made meanwhile, and perhaps deleted again
                if folder.is_file() or (folder.is_symlink() and not folder.is_dir()):
                    raise
            flush(folder.parent)

    def children(self, prefix: str) -> list[str]:
        try:
            return sorted(os.listdir(self.root / prefix))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, prefix: str) -> dict[str, int]:
        sizes: dict[str, int] = {}
        if (self.root / prefix).is_symlink():
            return sizes
        for folder, _, names in os.walk(self.root / prefix):
            below = Path(folder).relative_to(self.root).as_posix()
            for name in names:
                with suppress(FileNotFoundError):
                    sizes[f"{below}/{name}"] = os.lstat(f"{folder}/{name}").st_size
        return sizes

    def delete(self, key: str) -> None:
        path = self.root / key
        if not path.parent.resolve().is_relative_to(self.root.resolve()) or path.name == "..":
            raise InputError(f"{key} leads outside the store, so it was not deleted. Remove it by hand.")
        if path.is_dir() and not path.is_symlink():
            _delete_tree(path)
        else:
            path.unlink(missing_ok=True)


def _delete_tree(path: Path) -> None:
    """What a writer keeps adding meanwhile is left for the next time."""
    for _ in range(_RETRIES):
        try:
            return shutil.rmtree(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise


class S3(Storage):
    """An S3 prefix. Endpoint, region and credentials come from the usual AWS_* variables, or from a profile."""

    def __init__(self, url: str) -> None:
        from obstore.store import S3Store

        self.url = url.rstrip("/")
        settings = s3_settings()
        with self._explained():
            self._bucket = S3Store.from_url(
                self.url,
                client_options={"allow_http": settings.get("endpoint", "").startswith("http://")},
                retry_config={"max_retries": _RETRIES, "retry_timeout": timedelta(minutes=2)},
                **settings,
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            raise FeatureStoreError(
                f"S3 refused or did not answer: {str(error).splitlines()[0]}. Check that the bucket exists, "
                "and AWS_PROFILE, or AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            ) from error

    def get(self, key: str) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError):
            return bytes(self._bucket.get(key).bytes())
        return None

    def _write(self, key: str, data: bytes, mode: Literal["create", "overwrite"]) -> bool:
        from obstore.exceptions import AlreadyExistsError

        for attempt in range(_RETRIES + 1):
            # obstore also says this for a 409, which means that nothing was written and S3 wants a retry.
            with self._explained(), suppress(AlreadyExistsError):
                self._bucket.put(key, data, mode=mode)
                return True
            if mode == "create" and (stored := self.get(key)) is not None:
                # A retry whose first attempt landed unacknowledged collides with its own write.
                return stored == data
            time.sleep(0.02 * 2**attempt)
        raise FeatureStoreError(
            f"S3 kept answering that another request conflicts with writing {key}, so it was not written. "
            "Run the same command again."
        )

    def children(self, prefix: str) -> list[str]:
        with self._explained():
            listed = self._bucket.list_with_delimiter(prefix or None)
        # The console makes a folder by writing an empty object with the prefix's own name.
        files = [
            item["path"] for item in listed["objects"] if item["size"] or item["path"].strip("/") != prefix
        ]
        paths = [*listed["common_prefixes"], *files]
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def sizes(self, prefix: str) -> dict[str, int]:
        with self._explained():
            listed = (item for page in self._bucket.list(prefix) for item in page)
            return {item["path"]: item["size"] for item in listed if item["path"].strip("/") != prefix}

    def delete(self, key: str) -> None:
        keys = [key, *self.sizes(key)]
        with self._explained(), suppress(FileNotFoundError):
            self._bucket.delete(keys)


_ASK_AGAIN = timedelta(minutes=10)  # botocore renews temporary keys at least this long before they end


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def s3_settings() -> dict[str, Any]:
    """Arguments for obstore's `S3Store`. As in the AWS command line, variables go before the profile."""
    settings: dict[str, Any] = {
        "endpoint": _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "region": _variable("AWS_REGION", "AWS_DEFAULT_REGION"),
    }
    named = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
    if named or not _variable("AWS_ACCESS_KEY_ID"):
        settings = {key: settings.get(key) or value for key, value in _profile(named).items()}
    return {key: value for key, value in settings.items() if value}


def _profile(named: str | None) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
    from botocore.session import Session

    def provide() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _ASK_AGAIN,
        }

    try:
        session = Session()
        config = session.get_scoped_config()
        for machine_role in ("container-role", "iam-role"):  # obstore finds those itself
            session.get_component("credential_provider").remove(machine_role)
        if credentials := session.get_credentials():
            provide()  # an expired sign-in is explained here, not in the middle of a request
        elif named:
            raise NoCredentialsError
    except (BotoCoreError, ClientError) as error:
        raise InputError(
            f"The AWS profile {named or 'default'!r} cannot be used: {error}. Check AWS_PROFILE and the files "
            "in ~/.aws, or sign in again."
        ) from error
    services = session.full_config.get("services", {}).get(config.get("services"), {})
    return {
        "endpoint": services.get("s3", {}).get("endpoint_url") or config.get("endpoint_url"),
        "region": config.get("region"),
        "credential_provider": credentials and provide,
    }
