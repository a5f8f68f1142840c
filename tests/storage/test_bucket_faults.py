"""What object stores answer on a bad day, from a server on loopback that says what the test has it say."""

import http.server
import itertools
import threading

import numpy as np
import pytest

from fedkeel.storage import bucket
from fedkeel.storage.bucket import Bucket, Unreachable
from fedkeel.storage.commits import CommitLog
from fedkeel.storage.folder import Folder
from fedkeel.storage.records import StorageError
from tests.storage.test_commits import commit

PARTS = "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"


def error(code):
    return f"<Error><Code>{code}</Code></Error>"


@pytest.fixture
def store(monkeypatch):
    """Set its `answer`, which takes the method and the path, and returns the status and the body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = server.answer(self.command, self.path)
            self.send_response(status)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        do_DELETE = do_GET = do_HEAD = do_POST = do_PUT

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.fixture
def vetted(tmp_path):
    (found := Bucket("s3://runs/x", tmp_path))._is_vetted = True
    return found


@pytest.mark.parametrize(
    ("status", "raised", "message"),
    [
        (200, StorageError, "cannot create an object only if it is absent"),
        (501, StorageError, "cannot create an object only if it is absent"),
        (404, Unreachable, "404"),
    ],
    ids=["ignores the condition", "does not implement it", "a proxy with nothing behind it"],
)
def test_a_store_that_cannot_create_if_absent_is_refused(store, tmp_path, status, raised, message):
    store.answer = lambda *_: (status, "")
    with pytest.raises(raised, match=message):
        Bucket("s3://runs/x", tmp_path).create("commits/0.json", b"")


@pytest.mark.parametrize("code", ["InternalError", "SlowDown"])
def test_an_error_inside_a_200_is_a_passing_fault(store, vetted, code):
    store.answer = lambda method, path: (
        200,
        PARTS if "uploads" in path else error(code) * (method == "POST"),
    )
    with pytest.raises(Unreachable, match=code):
        vetted.put("models/large", lambda path: path.write_bytes(bytes(9 * 2**20)))


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (400, "InvalidRequest", "refused a request"),
        (409, "BlobArchived", "if it is archived, restore it"),
        (404, "ContainerNotFound", "does not exist; create it"),
    ],
)
def test_a_lasting_refusal_is_no_outage_whatever_the_bucket_is_called(store, tmp_path, status, code, message):
    store.answer = lambda *_: (status, error(code))
    with pytest.raises(StorageError, match=message):
        Bucket("s3://connection/x", tmp_path).read("start")


def test_an_object_is_deleted_with_a_request_that_every_server_knows(store, vetted):
    methods = []
    store.answer = lambda method, _: methods.append(method) or (204, "")
    vetted.delete("models/old")
    assert methods == ["DELETE"]


def test_having_no_credentials_is_an_error_that_says_how_to_give_some(store, vetted, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setattr(bucket, "_SIGN_IN_SECONDS", 0)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "for another cloud")
    paths = []
    store.answer = lambda _, path: paths.append(path) or (404, "")
    with pytest.raises(StorageError, match=r"no credentials for s3://runs/x.*AWS_ACCESS_KEY_ID"):
        vetted.read("start")
    assert set(paths) == {"/latest/api/token"}


def test_an_upload_that_ran_out_of_time_gets_longer_at_its_next_try(store, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "_SILENCE_SECONDS", 0.05)
    store.answer = lambda *_: threading.Event().wait(0.3) or (200, "")
    (slow := Bucket("s3://runs/x", tmp_path))._is_vetted = True
    for tries in itertools.count(1):
        assert tries < 6
        try:
            slow.put("models/one", lambda path: path.write_bytes(b"model"))
        except Unreachable:
            continue
        break
    assert tries > 1


def test_a_refusal_to_prune_is_logged_and_fails_nothing(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise StorageError("deleting is forbidden")

    log = CommitLog(Folder(tmp_path))
    monkeypatch.setattr(Folder, "delete", refuse)
    for round in range(5):
        commit(log, round, {"w": np.full(1, round)})
        log.prune()
    assert "deleting is forbidden" in caplog.text
