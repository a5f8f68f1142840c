"""A prefix of S3, Google Cloud Storage or Azure Blob Storage. Credentials come from the environment."""

import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from fedkeel.storage.folder import PIECE_BYTES
from fedkeel.storage.records import StorageError

_PARTS_AT_ONCE = 4
_MAX_PARTS = 9000
_MIN_PART_BYTES = 8 * 2**20
_SILENCE_SECONDS = 60
_MAX_UPLOAD_SECONDS = 3600
_SIGN_IN_SECONDS = 20
"""How long to wait for the machine's identity. A new pod's identity service may take seconds to answer."""
_BUSY = re.compile(
    r"status code: (408|409|429|50[02-9]|5[1-9]\d)|<Code>(RequestTimeout|InternalError|SlowDown)"
)
_ANSWERED = re.compile(r"status code: \d|Server returned error response")
_NO_ANSWER = re.compile(r"HTTP error|timed out|(^|\s)connection\s", re.IGNORECASE)
_ASKED_FOR_IDENTITY = re.compile(r"/latest/(api/token|meta-data)|/computeMetadata/|/metadata/identity/")
_KEY_VARIABLES = {
    "s3": re.compile("AWS_ACCESS_KEY_ID"),
    "gs": re.compile("GOOGLE_(SERVICE_ACCOUNT|APPLICATION_CREDENTIALS)"),
    "az": re.compile("AZURE_(STORAGE|CLIENT|FEDERATED)_.*(KEY|TOKEN|SECRET)"),
}
_READS_AT_ONCE = 32
"""Reads overlap, because an object store takes tens of milliseconds for each."""
_OWN_404 = "has no such object"
_NO_CONDITION = (
    "{} cannot create an object only if it is absent, so two aggregators could both commit a round; "
    "use a store with conditional writes (If-None-Match), or a claim"
)


class Unreachable(OSError):
    """The object store does not answer for now."""


class _NoCredentials(StorageError):
    """The environment has no keys for the object store, and the machine has no identity."""


class Bucket:
    """A Store under a prefix of an object store. An outage raises Unreachable, and a refusal StorageError."""

    def __init__(self, url: str, scratch: Path) -> None:
        self.root = url.rstrip("/")
        self._scratch = scratch
        self._is_vetted = False
        self._is_signed_in = False
        self._upload_seconds = _SILENCE_SECONDS

    def scan(self, folder: str) -> Iterator[str]:
        with self._translated_errors():
            yield from (entry["path"] for batch in self._store.list(folder) for entry in batch)

    def names(self, folder: str) -> list[str]:
        return sorted(self.scan(folder))

    def read_each(self, names: Iterable[str]) -> Iterator[bytes | None]:
        remaining = iter(names)
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            while batch := list(islice(remaining, _READS_AT_ONCE)):
                yield from pool.map(self._read_if_present, batch)

    def _read_if_present(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except FileNotFoundError:
            return None

    def exists(self, name: str) -> bool:
        try:
            with self._translated_errors():
                self._store.head(name)
        except FileNotFoundError:
            return False
        return True

    def read(self, name: str) -> bytes:
        with self._reading(name):
            return bytes(self._store.get(name).bytes())

    def stream(self, name: str) -> tuple[int, Iterator[bytes]]:
        with self._reading(name):
            found = self._store.get(name)

        def pieces() -> Iterator[bytes]:
            with self._reading(name):
                yield from map(bytes, found.stream(PIECE_BYTES))

        return found.meta["size"], pieces()

    @contextmanager
    def local(self, name: str) -> Iterator[Path]:
        with self._scratch_file(name) as path:
            with path.open("wb") as file, self._reading(name):
                file.writelines(self._store.get(name).stream())
            yield path

    def put(self, name: str, write: Callable[[Path], object]) -> None:
        self._require_conditional_writes()
        with self._scratch_file(name) as path:
            write(path)
            part_bytes = max(_MIN_PART_BYTES, path.stat().st_size // _MAX_PARTS)
            started_at = time.monotonic()
            try:
                with self._not_found_as_outage(), self._translated_errors():
                    self._uploader.put(name, path, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)
            except Unreachable:
                # obstore's read timeout also limits how long one part may take to send, even if it is moving
                # steadily. If that may be the cause, the next attempt gets a client with a longer timeout.
                if time.monotonic() - started_at >= self._upload_seconds:
                    self._upload_seconds = min(4 * self._upload_seconds, _MAX_UPLOAD_SECONDS)
                    del self._uploader
                raise

    def create(self, name: str, content: bytes) -> None:
        self._require_conditional_writes()
        if self._try_create(name, content):
            return
        # Read the object to see who won. It may be our own, because obstore repeats a request whose answer
        # was lost. There may also be none, because two writes at once may both be refused.
        with self._not_found_as_outage():
            if self.read(name) != content:
                raise FileExistsError(name)

    def delete(self, name: str) -> None:
        try:
            with self._translated_errors():
                self._store.delete(name)
        except FileNotFoundError:
            pass

    def sync_folder(self, folder: str) -> None:
        """Do nothing, because an object that can be seen is durable already."""

    def _require_conditional_writes(self) -> None:
        """Check, before the first write, that the server refuses to create an object that exists.

        Some servers accept the condition and then ignore it, so the only way to know is to try.
        """
        if self._is_vetted:
            return
        name = f"probes/{uuid.uuid4().hex}"
        self._try_create(name, b"first")
        is_ignored = self._try_create(name, b"second")
        self.delete(name)
        if is_ignored:
            raise StorageError(_NO_CONDITION.format(self.root))
        self._is_vetted = True

    def _try_create(self, name: str, content: bytes) -> bool:
        try:
            with self._not_found_as_outage(), self._translated_errors():
                self._store.put(name, content, mode="create", use_multipart=False)
        except FileExistsError:
            return False
        except StorageError as error:
            if "status code: 501" in str(error):
                raise StorageError(_NO_CONDITION.format(self.root)) from None
            raise
        return True

    @contextmanager
    def _not_found_as_outage(self) -> Iterator[None]:
        """Raise Unreachable for a 404 in the course of a write, so that the write is tried again."""
        try:
            yield
        except FileNotFoundError:
            raise Unreachable(f"{self.root} answers a write with 404, or with a conflict") from None

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Translate the errors of a read.

        Callers take a missing file for damage. So only the object store's own 404 raises FileNotFoundError,
        and any other, such as a proxy's, counts as an outage.
        """
        try:
            with self._translated_errors():
                yield
        except FileExistsError:
            raise StorageError(
                f"{self.root} will not give out {name}; if it is archived, restore it"
            ) from None
        except FileNotFoundError as error:
            if not error.args[-1].endswith(_OWN_404):
                raise Unreachable(f"{self.root} answers 404 for {name}, but not as an object store") from None
            raise

    @contextmanager
    def _scratch_file(self, name: str) -> Iterator[Path]:
        # A reader may keep the file open, and NFS cannot remove its folder until it is closed.
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
            yield Path(folder, name.rpartition("/")[2])

    @cached_property
    def _store(self) -> Any:
        store = self._connect(_SILENCE_SECONDS)
        scheme, _, _ = self.root.partition(":")
        has_keys = any(_KEY_VARIABLES[scheme].match(name) for name in os.environ)
        if not has_keys:
            self._wait_for_an_identity(store)
        self._is_signed_in = True
        return store

    @cached_property
    def _uploader(self) -> Any:
        if self._upload_seconds == _SILENCE_SECONDS:
            return self._store
        return self._connect(self._upload_seconds)

    def _wait_for_an_identity(self, store: Any) -> None:
        """Wait for the machine's identity, which obstore asks for when the environment has no keys.

        If none comes, raise _NoCredentials. Missing credentials are a mistake in the setup, so the run must
        not wait for them as it does for an outage.
        """
        give_up_at = time.monotonic() + _SIGN_IN_SECONDS
        while True:
            try:
                with self._translated_errors():
                    store.head("probes/identity")
            except _NoCredentials:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(1)
                continue
            except (OSError, StorageError):
                # This is only a probe. The caller's own request will report any other error.
                pass
            return

    def _connect(self, silence_seconds: float) -> Any:
        from obstore.store import from_url

        # Some S3 servers cannot delete several objects in one request, and we never ask for that.
        config: Any = {"disable_bulk_delete": True} if self.root.startswith("s3://") else None
        endpoints = (value for name, value in os.environ.items() if re.match("(AWS|AZURE)_.*ENDPOINT", name))
        return from_url(
            self.root,
            config=config,
            client_options={
                "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
                # The default timeout would limit a whole download to 30 s.
                "timeout": timedelta(days=1),
                "read_timeout": timedelta(seconds=silence_seconds),
            },
            # A few retries are enough, because the run itself tries again, and says that it is waiting.
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=15)},
        )

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        """Turn obstore's errors into FileExistsError, FileNotFoundError, Unreachable or StorageError."""
        try:
            from obstore import exceptions
        except ImportError:
            raise StorageError(f"{self.root} needs obstore: install fedkeel with the extra buckets") from None
        try:
            yield
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise FileExistsError(self.root) from None
        except (FileNotFoundError, exceptions.NotFoundError) as error:
            if re.search("NoSuchBucket|ContainerNotFound", str(error)):
                raise StorageError(f"the bucket of {self.root} does not exist; create it") from None
            if re.search("NoSuchKey|BlobNotFound", str(error)):
                raise FileNotFoundError(f"{self.root} {_OWN_404}") from None
            raise FileNotFoundError(f"{self.root} answers 404") from None
        except (NotImplementedError, exceptions.NotSupportedError):
            raise StorageError(_NO_CONDITION.format(self.root)) from None
        except exceptions.BaseError as error:
            text = " ".join(str(error).partition("\n\nDebug source")[0].split())
            is_busy = _BUSY.search(text)
            is_unanswered = _NO_ANSWER.search(text) and not _ANSWERED.search(text)
            if _ASKED_FOR_IDENTITY.search(text) and not (self._is_signed_in or is_busy):
                raise _NoCredentials(
                    f"there are no credentials for {self.root}: the environment has no keys, and the machine "
                    "has no identity. Set variables such as AWS_ACCESS_KEY_ID, or spec.storage.secretName; "
                    "profiles in ~/.aws are not read"
                ) from None
            if is_busy or is_unanswered:
                raise Unreachable(f"{self.root} does not answer: {text:.400}") from None
            fix = "check the URL, the bucket and the credentials"
            raise StorageError(f"{self.root} refused a request; {fix}: {text:.500}") from None
