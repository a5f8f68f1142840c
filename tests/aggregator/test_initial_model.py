import base64
import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save

from fedkeel.protocol.tasks import Kind
from fedkeel.storage.sources import open_model
from fedkeel.tensors.trees import in_memory
from tests.builders import assert_identical

OWN = {"w": np.zeros(2, np.float32), "n": np.array(0)}
START = {"w": np.float32([1, 2]), "n": np.array(3)}
UNREACHABLE = "http://127.0.0.1:9"
FLOAT8 = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [0, 2]}}).encode()


@pytest.fixture
def web(tmp_path):
    class Files(SimpleHTTPRequestHandler):
        outages = 1

        def send_header(self, name, value):
            if not (name == "Content-Length" and "unsized" in self.path):
                super().send_header(name, value)

        def copyfile(self, source, target):
            is_cut = "cut" in self.path and Files.outages
            Files.outages -= bool(is_cut)
            target.write(source.read()[: -5 if is_cut else None])

        def do_GET(self):
            if self.headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:a@b').decode()}":
                self.path = self.path.removeprefix(UNREACHABLE)
            if "shaky" in self.path and Files.outages:
                Files.outages -= 1
                return self.send_error(503)
            if "moved" in self.path:
                self.send_response(302)
                self.send_header("Location", self.path.replace("moved", "cut"))
                return self.end_headers()
            return super().do_GET()

    handler = functools.partial(Files, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    "url",
    [
        "{}/my start",
        "file://{}/my%20start",
        *(f"http://{{web}}/my%20start?{fault}" for fault in ("shaky", "cut", "cut-unsized", "moved")),
    ],
)
async def test_model_0_has_the_files_values_in_the_learners_types(stage, web, url):
    (stage.folder / "my start").write_bytes(save(START | {"w": START["w"].astype(np.float16)}))
    await stage.start(OWN, initialModel={"url": url.format(stage.folder, web=web)})
    await stage.a.order(Kind.TRAIN, 1)
    assert_identical(stage.last_model(), START)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"w": START["w"]}, "it lacks the learner's tensor 'n'"),
        (START | {"v": np.zeros(1)}, "it has tensor 'v', which the learner's model lacks"),
        (START | {"w": np.zeros(3)}, "its tensor 'w' is float64[3], but the learner's is float32[2]"),
        (START | {"n": np.array(0.5)}, "its tensor 'n' is float64[], but the learner's is int64[]"),
        (START | {"w": np.array([1e300, 0])}, "its tensor 'w' holds NaN or infinity as float32"),
    ],
)
async def test_a_file_that_does_not_fit_the_learner_fails_the_run(stage, model, message):
    (stage.folder / "start").write_bytes(save(model))
    await stage.start(OWN, initialModel={"url": str(stage.folder / "start")})
    status = await stage.status_when(lambda status: status.phase == "Failed")
    assert f"spec.initialModel.url cannot be used: {message}" in status.message


@pytest.mark.parametrize(
    ("url", "content", "message"),
    [
        ("{}/absent", b"", "the aggregator finds no file"),
        ("{}/start", b"PK\3\4 a torch checkpoint", "save the model with the safetensors library"),
        ("{}/start", save({}), "a model has 1 to"),
        ("{}/start", len(FLOAT8).to_bytes(8, "little") + FLOAT8 + bytes(2), "a type that numpy lacks"),
        ("http://{web}/start?secret", save(START)[:-1], "is not a whole safetensors file"),
        ("http://{web}/absent?secret", b"", "HTTP Error 404"),
        ("http://{web}/a b?secret", b"", "not a valid URL"),
        ("http://me:secret@{web}/start", b"", "a user name in the URL is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_file_that_cannot_be_read_fails_the_run_before_any_site_joins(
    stage, web, url, content, message
):
    (stage.folder / "start").write_bytes(content)
    await stage.start(initialModel={"url": url.format(stage.folder, web=web)})
    status = await stage.status_when(lambda status: status.phase == "Failed")
    assert (status.reason, message in status.message) == ("NoInitialModel", True), status.message
    assert "secret" not in status.message


@pytest.mark.parametrize(
    ("in_file", "in_learner"), [("", "_orig_mod."), ("module.", ""), ("", "module._module.")]
)
async def test_the_files_names_may_differ_by_a_wrappers_prefix(stage, in_file, in_learner):
    def prefixed(prefix, model):
        return {f"net.{prefix}{name}": tensor for name, tensor in model.items()}

    (stage.folder / "start").write_bytes(save(prefixed(in_file, START)))
    await stage.start(prefixed(in_learner, OWN), initialModel={"url": str(stage.folder / "start")})
    await stage.a.order(Kind.TRAIN, 1)
    assert_identical(stage.last_model(), prefixed(in_learner, START))


def test_a_download_goes_through_the_environments_proxy(web, tmp_path, monkeypatch):
    (tmp_path / "start").write_bytes(save(START))
    monkeypatch.setenv("http_proxy", f"http://me:a%40b@{web}")
    monkeypatch.setenv("no_proxy", "")
    model = open_model(f"{UNREACHABLE}/start?cut", tmp_path, tmp_path, threading.Event())
    assert_identical(in_memory(model), START)


async def test_a_token_in_the_url_is_not_stored_and_may_be_renewed(stage, web):
    (stage.folder / "start").write_bytes(save(START))
    await stage.start(OWN, initialModel={"url": f"http://{web}/start?secret"})
    await stage.a.order(Kind.TRAIN, 1)
    assert not [file for file in stage.folder.glob("store/setups/*") if "secret" in file.read_text()]
    await stage.start(initialModel={"url": f"http://{web}/start?renewed"})
    assert (await stage.status_when(lambda _: True)).phase == "Running"
