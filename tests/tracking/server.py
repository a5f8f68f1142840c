"""A real MLflow server, and a relay before it with which a test makes it misbehave."""

import http.client
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3

from tests.builders import wait_until
from tests.faults.rig import free_port

# Neither the server nor the tests' own client may call anything else.
os.environ |= {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class Mlflow:
    """Reads results with MLflow's own client."""

    def __init__(self, host, port):
        from mlflow import MlflowClient

        self.address = (host, port)
        self.uri = f"http://{host}:{port}"
        self.client = MlflowClient(self.uri)

    def runs(self, experiment):
        found = self.client.get_experiment_by_name(experiment)
        return self.client.search_runs([found.experiment_id], order_by=["start_time"]) if found else []

    def series(self, run, key):
        return sorted((m.step, m.value) for m in self.client.get_metric_history(run.info.run_id, key))

    def files(self, run, folder):
        """Download the run's files, and return their content by name."""
        from mlflow.artifacts import download_artifacts

        folder.mkdir()
        download_artifacts(run.info.artifact_uri, dst_path=str(folder), tracking_uri=self.uri)
        return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def running_mlflow(folder, host="127.0.0.1"):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", f"--host={host}", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{folder}/db", f"--artifacts-destination={folder}/files"]

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", f"http://{host}:{port}/health", retries=False).status == 200

    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, start_new_session=True)
    try:
        server = Mlflow(host, port)
        wait_until(is_ready)
        yield server
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Relay(ThreadingHTTPServer):
    """Passes requests on to a server.

    `before` and `after` are called with each request. If one returns a status, that is the answer.
    """

    def __init__(self, target, tls=None):
        super().__init__(("127.0.0.1", 0), _Relaying)
        self.target = target
        self.uri = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.before = self.after = lambda request: None
        self.paths = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def hang(self, request):
        self.closing.wait()
        return 503

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()

    def handle_error(self, request, address):
        """The aggregator may have gone before it is answered."""


class _Relaying(BaseHTTPRequestHandler):
    def relay(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(self.path)
        if status := self.server.before(self):
            return self.send_error(status)
        connection = http.client.HTTPConnection(*self.server.target)
        connection.request(self.command, self.path, self.body, dict(self.headers))
        response = connection.getresponse()
        content = response.read()
        connection.close()
        if status := self.server.after(self):
            return self.send_error(status)
        self.send_response(response.status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content)

    do_GET = do_POST = do_PUT = relay

    def log_message(self, *_):
        pass
