"""A real S3 server, SeaweedFS, with one bucket and one key."""

import json
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.builders import wait_until
from tests.faults.rig import free_port

_KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-secret", "AWS_REGION": "us-east-1"}


@dataclass(frozen=True)
class S3:
    host: str
    port: int

    def environment(self, port=None):
        return {**_KEYS, "AWS_ENDPOINT_URL": f"http://{self.host}:{port or self.port}"}

    def bucket(self):
        config = {name.lower(): value for name, value in self.environment().items()}
        return S3Store("runs", **config, client_options={"allow_http": True}, retry_config={"max_retries": 0})

    def names(self, prefix):
        return [entry["path"] for entry in self.bucket().list(prefix).collect()]


@contextmanager
def running_s3(folder, host="127.0.0.1"):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: run make cluster-tools")
    key = {"accessKey": _KEYS["AWS_ACCESS_KEY_ID"], "secretKey": _KEYS["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "tester", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += [f"-dir={folder}", f"-ip={host}", f"-ip.bind={host}", "-s3", f"-s3.config={folder}/s3.json"]
    flags += [
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=64",
        "-master.telemetry=false",
        "-volume.max=50",
    ]
    server = S3(host, ports["s3.port"])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(OSError, BaseError):
            with suppress(urllib.error.HTTPError):
                opener.open(f"http://{host}:{ports['filer.port']}/buckets/runs/", data=b"").close()
            return server.bucket().put("ready", b"yes")

    with (folder / "log").open("w") as log:
        process = subprocess.Popen(["weed", "server", *flags], cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(is_ready)
        yield server
    finally:
        process.kill()
        process.wait()
