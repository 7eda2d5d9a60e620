"""A cache on `s3://`, through fsspec. Credentials come from the AWS variables and files."""

import os
import random
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import s3fs
from botocore import exceptions

from attncache.cache.storage.store import DirectoryListing, Store
from attncache.core.errors import StorageError
from attncache.core.io.files import AtomicWriter, add_path_to_errors

MAX_ATTEMPTS = 7
INITIAL_BACKOFF_SECONDS = 1.0
"""The maximum delay before the first retry. It doubles with each further retry."""
REQUEST_TIMEOUT_SECONDS = 30.0
"""The connect and read timeout of each request."""

_ACCESS_ERRORS = (
    PermissionError,
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.ProfileNotFound,
)


class S3Store(Store):
    concurrency = 32

    def __init__(self, url: str) -> None:
        match = re.fullmatch(r"(?i:s3):/+([\w.-]+(?:/[^?@]*?)?)/*", url)
        if not match:  # the message omits `url`, which may contain a secret
            raise StorageError(
                "An S3 URL must be s3://BUCKET/PREFIX, without ? or @. Set credentials and "
                "the endpoint in the AWS_* variables or in ~/.aws."
            )
        self.location = f"s3://{match[1]}"
        self._clients: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Store, (self.location,)

    def read_bytes(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        def read_object(client: Any, url: str) -> bytes:
            if length is None:
                return client.cat_file(url, start or None, max_concurrency=1)
            content = client.cat_file(url, start=start, end=start + length)
            if len(content) != length:
                raise EOFError
            return content

        return b"" if length == 0 else self.send_request("read", key, read_object)

    def list_directory(self, directory: str = "") -> DirectoryListing:
        listing, entries = DirectoryListing({}, []), []
        with suppress(FileNotFoundError):
            entries = self.send_request("list", directory, lambda s3, url: s3.ls(url, detail=True))
        for entry in entries:
            name = entry["name"].rpartition("/")[2]
            if not name or name.startswith("."):
                continue
            if entry["type"] == "directory":
                listing.directories.append(name)
            else:
                listing.files[name] = entry["size"]
        return listing

    def open_writer(self, key: str, is_replacement: bool = False) -> AtomicWriter:
        return _S3Writer(self, key)

    def delete_file(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.send_request("delete", key, lambda client, url: client.rm_file(url))

    def send_request[T](self, operation: str, key: str, action: Callable[[Any, str], T]) -> T:
        """Call `action(client, url)` for `key`, up to `MAX_ATTEMPTS` times.

        This replaces the libraries' retries, which accept a well-formed but short response body.
        Their messages and tracebacks are dropped, because they can contain keys and signatures.
        """
        url = self.get_path(key)
        for attempt in range(MAX_ATTEMPTS):
            if attempt:
                time.sleep(INITIAL_BACKOFF_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1))
            try:
                return action(self._get_client(), url)
            except (FileNotFoundError, FileExistsError) as error:
                raise type(error)(url) from None
            except _ACCESS_ERRORS as error:
                raise StorageError(
                    f"Cannot {operation} {url}: access denied ({_get_error_code(error)}). "
                    "Check the AWS_* variables or ~/.aws, and the bucket's permissions."
                ) from None
            except Exception as error:  # aiohttp, botocore and s3fs raise different exception types
                last_error = _get_error_code(error)
        raise StorageError(
            f"Cannot {operation} {url}: {MAX_ATTEMPTS} attempts failed, last with {last_error}. "
            "Check the endpoint and the network, and rerun the command."
        )

    def _get_client(self) -> Any:
        """Return this process's client: connections do not survive a fork."""
        if os.getpid() not in self._clients:
            client = s3fs.S3FileSystem(
                skip_instance_cache=True,
                use_listings_cache=False,
                config_kwargs={
                    "connect_timeout": REQUEST_TIMEOUT_SECONDS,
                    "read_timeout": REQUEST_TIMEOUT_SECONDS,
                    "retries": {"total_max_attempts": 1},
                    "max_pool_connections": 2 * self.concurrency,
                },
            )
            client.retries = 1
            client.connect()
            self._clients.setdefault(os.getpid(), client)
        return self._clients[os.getpid()]


class _S3Writer:
    """Buffers an object in a temporary file, and uploads it atomically."""

    def __init__(self, store: S3Store, key: str) -> None:
        self._store, self._key = store, key
        self.file = tempfile.NamedTemporaryFile(prefix="attncache-")  # noqa: SIM115

    def write(self, content: bytes | memoryview) -> None:
        with add_path_to_errors(self.file.name):
            self.file.write(content)
            self.file.flush()

    def commit_file(self, *, replace: bool) -> bool:
        def upload_file(client: Any, url: str) -> bool:
            try:
                client.put_file(self.file.name, url, mode="overwrite" if replace else "create")
            except OSError as error:
                if _get_error_code(error) != "PreconditionFailed":
                    raise
                return False
            return True

        try:
            return self._store.send_request("write", self._key, upload_file)
        except FileNotFoundError:
            raise StorageError(
                f"The bucket of {self._store.location} does not exist. Create it first."
            ) from None
        finally:
            self.discard_file()

    def discard_file(self) -> None:
        with suppress(OSError):  # on a full disk, the flush fails again
            self.file.close()


def _get_error_code(error: BaseException) -> str:
    """Return the server's error code if `error` has one, else the name of its type."""
    response = getattr(error.__cause__ or error, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return code or type(error).__name__
