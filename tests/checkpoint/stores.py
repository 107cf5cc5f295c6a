"""The stores of a cluster: an S3 server, and one folder as two clients with caches see it."""

import http.client
import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest

# So that the client reads no configuration of this machine's, and asks no other host.
ISOLATED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "*",
}


class Bucket:
    def __init__(self, port):
        self.port, self.url = port, f"s3://b{secrets.token_hex(4)}"
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{port}",
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 2}, "read_timeout": 20},
        }
        self.spoil()
        self.client().call_s3("create_bucket", Bucket=self.url.removeprefix("s3://"))

    def client(self):
        client = fsspec.filesystem("s3", **self.options)
        client.invalidate_cache()
        return client

    def files(self):
        return sorted(key.partition("/")[2] for key in self.client().find(self.url))

    def spoil(self, *faults):
        """Replace the server's faults. Returns the requests that it has served since last time."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)
        connection.request("POST", "/_faults", json.dumps(faults))
        return json.load(connection.getresponse())


@contextmanager
def s3_server():
    """Gives its port."""
    for package in ("s3fs", "flask_cors", "moto"):
        pytest.importorskip(package)
    command = [sys.executable, "-I", str(Path(__file__).with_name("s3_server.py"))]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ISOLATED.items():
            patch.setenv(name, value)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            try:
                yield int(server.stdout.readline())
            finally:
                server.kill()


@contextmanager
def two_clients(root, seconds):
    """The folder itself, and two mounts of it that each remember names and sizes for a while."""
    unmount = shutil.which("fusermount3") or shutil.which("fusermount")
    if not (unmount and shutil.which("bindfs")):
        pytest.skip("needs bindfs and FUSE")
    server, *clients = folders = [root / name for name in ("server", "left", "right")]
    for folder in folders:
        folder.mkdir()
    caches = f"entry_timeout={seconds},attr_timeout={seconds},negative_timeout={seconds}"
    try:
        for client in clients:
            mount = ["bindfs", "--no-allow-other", "-o", caches, server, client]
            if subprocess.run(mount, timeout=20).returncode:
                pytest.skip("FUSE cannot mount here")
        yield folders
    finally:
        for client in clients:
            subprocess.run([unmount, "-uqz", client], timeout=20)
