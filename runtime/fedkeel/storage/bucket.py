"""A prefix of S3, Google Cloud Storage or Azure Blob Storage. Credentials come from the environment."""

import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from fedkeel.storage.records import StorageError

_PARTS_AT_ONCE = 4
_MAX_PARTS = 9000
_MIN_PART_BYTES = 8 * 2**20
_SILENCE_SECONDS = 60
_MAX_UPLOAD_SECONDS = 3600
_SIGN_IN_SECONDS = 20
"""A new pod's identity service may take some seconds to answer."""
_BUSY = re.compile(
    r"status code: (408|409|429|50[02-9]|5[1-9]\d)|<Code>(RequestTimeout|InternalError|SlowDown)"
)
_ANSWERED = re.compile(r"status code: \d|Server returned error response")
_SILENT = re.compile(r"HTTP error|timed out|(^|\s)connection\s", re.IGNORECASE)
_ASKED_FOR_IDENTITY = re.compile(r"/latest/(api/token|meta-data)|/computeMetadata/|/metadata/identity/")
_KEY_VARIABLES = {
    "s3": re.compile("AWS_ACCESS_KEY_ID"),
    "gs": re.compile("GOOGLE_(SERVICE_ACCOUNT|APPLICATION_CREDENTIALS)"),
    "az": re.compile("AZURE_(STORAGE|CLIENT|FEDERATED)_.*(KEY|TOKEN|SECRET)"),
}
_OWN_404 = "has no such object"
_NO_CONDITION = (
    "{} cannot create an object only if it is absent, so two aggregators could both commit a round; "
    "use a store with conditional writes (If-None-Match), or a claim"
)


class Unreachable(OSError):
    """The object store does not answer for now."""


class _NoCredentials(StorageError):
    pass


class Bucket:
    def __init__(self, url: str, scratch: Path) -> None:
        self.root = url.rstrip("/")
        self._scratch = scratch
        self._is_vetted = False
        self._is_signed_in = False
        self._upload_seconds = _SILENCE_SECONDS

    def names(self, kind: str) -> list[str]:
        with self._errors():
            return sorted(entry["path"] for batch in self._store.list(kind) for entry in batch)

    def exists(self, name: str) -> bool:
        try:
            with self._errors():
                self._store.head(name)
        except FileNotFoundError:
            return False
        return True

    def read(self, name: str) -> bytes:
        with self._reading(name):
            return bytes(self._store.get(name).bytes())

    @contextmanager
    def local(self, name: str) -> Iterator[Path]:
        with self._draft(name) as path:
            with path.open("wb") as file, self._reading(name):
                file.writelines(self._store.get(name).stream())
            yield path

    def put(self, name: str, write: Callable[[Path], object]) -> None:
        self._vet()
        with self._draft(name) as path:
            write(path)
            part_bytes = max(_MIN_PART_BYTES, path.stat().st_size // _MAX_PARTS)
            started_at = time.monotonic()
            try:
                with self._expecting_an_answer(), self._errors():
                    self._uploader.put(name, path, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)
            except Unreachable:
                # The library's limit on silence also bounds the sending of a part, however steady that is.
                if time.monotonic() - started_at >= self._upload_seconds:
                    self._upload_seconds = min(4 * self._upload_seconds, _MAX_UPLOAD_SECONDS)
                    del self._uploader
                raise

    def create(self, name: str, content: bytes) -> None:
        self._vet()
        # The library repeats a request whose answer was lost, and so may find our own object there.
        if self._try_create(name, content):
            return
        # Two writes at once may both be turned away.
        with self._expecting_an_answer():
            if self.read(name) != content:
                raise FileExistsError(name)

    def delete(self, name: str) -> None:
        try:
            with self._errors():
                self._store.delete(name)
        except FileNotFoundError:
            pass

    def settle(self, kind: str) -> None:
        """An object that can be seen is durable."""

    def _vet(self) -> None:
        """Some servers accept the condition and then ignore it, so it is tried before anything is written."""
        if not self._is_vetted:
            name = f"probes/{uuid.uuid4().hex}"
            self._try_create(name, b"first")
            is_ignored = self._try_create(name, b"second")
            self.delete(name)
            if is_ignored:
                raise StorageError(_NO_CONDITION.format(self.root))
            self._is_vetted = True

    def _try_create(self, name: str, content: bytes) -> bool:
        try:
            with self._expecting_an_answer(), self._errors():
                self._store.put(name, content, mode="create", use_multipart=False)
        except FileExistsError:
            return False
        except StorageError as error:
            if "status code: 501" in str(error):
                raise StorageError(_NO_CONDITION.format(self.root)) from None
            raise
        return True

    @contextmanager
    def _expecting_an_answer(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise Unreachable(f"{self.root} answers a write with 404, or with a conflict") from None

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """A missing file counts as damage, so a 404 has to be the store's own, and not a proxy's."""
        try:
            with self._errors():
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
    def _draft(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder, name.rpartition("/")[2])

    @cached_property
    def _store(self) -> Any:
        store = self._connect(_SILENCE_SECONDS)
        if not any(map(_KEY_VARIABLES[self.root.partition(":")[0]].match, os.environ)):
            self._wait_for_an_identity(store)
        self._is_signed_in = True
        return store

    @cached_property
    def _uploader(self) -> Any:
        return (
            self._store if self._upload_seconds == _SILENCE_SECONDS else self._connect(self._upload_seconds)
        )

    def _wait_for_an_identity(self, store: Any) -> None:
        """With no keys, the library asks the machine for an identity. Having none is no outage."""
        give_up_at = time.monotonic() + _SIGN_IN_SECONDS
        while True:
            try:
                with self._errors():
                    store.head("probes/identity")
            except _NoCredentials:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(1)
                continue
            except (OSError, StorageError):
                # The request that this one stands in for will say what else is wrong.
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
                # The default bounds a whole download at 30 s.
                "timeout": timedelta(days=1),
                "read_timeout": timedelta(seconds=silence_seconds),
            },
            # The run goes on trying after these, and says that it is waiting.
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=15)},
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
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
            is_own = re.search("NoSuchKey|BlobNotFound", str(error))
            raise FileNotFoundError(f"{self.root} {_OWN_404 if is_own else 'answers 404'}") from None
        except (NotImplementedError, exceptions.NotSupportedError):
            raise StorageError(_NO_CONDITION.format(self.root)) from None
        except exceptions.BaseError as error:
            text = " ".join(str(error).partition("\n\nDebug source")[0].split())
            if _ASKED_FOR_IDENTITY.search(text) and not (self._is_signed_in or _BUSY.search(text)):
                raise _NoCredentials(
                    f"there are no credentials for {self.root}: the environment has no keys, and the machine "
                    "has no identity. Set variables such as AWS_ACCESS_KEY_ID, or spec.storage.secretName; "
                    "profiles in ~/.aws are not read"
                ) from None
            if _BUSY.search(text) or (_SILENT.search(text) and not _ANSWERED.search(text)):
                raise Unreachable(f"{self.root} does not answer: {text:.400}") from None
            fix = "check the URL, the bucket and the credentials"
            raise StorageError(f"{self.root} refused a request; {fix}: {text:.500}") from None
