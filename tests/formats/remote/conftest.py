import itertools
import logging
import os

import pytest

from tests.formats.remote.servers import Web
from voxfeed.io.remote import retrying

_bucket_numbers = itertools.count()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path_factory):
    """No client may find the machine's own credentials, proxies or metadata service."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "TENSORSTORE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    absent = str(tmp_path_factory.getbasetemp() / "absent")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, absent)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setattr(retrying, "FIRST_PAUSE", 0.001)


@pytest.fixture
def web(tmp_path):
    server = Web(tmp_path)
    yield server
    server.close()


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


class Bucket:
    def __init__(self, endpoint, folder):
        import boto3

        self.name = f"scans-{next(_bucket_numbers)}"
        self.url, self.folder, self.endpoint = f"s3://{self.name}", folder, endpoint
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id="dummy-key",
            aws_secret_access_key="dummy-secret",
        )
        self.client.create_bucket(Bucket=self.name)

    def upload(self, pattern="*", **options):
        for path in self.folder.rglob(pattern):
            if path.is_file():
                key = path.relative_to(self.folder).as_posix()
                self.client.put_object(Bucket=self.name, Key=key, Body=path.read_bytes(), **options)
        return self.url


@pytest.fixture
def bucket(s3_endpoint, tmp_path, monkeypatch, only_loopback):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    return Bucket(s3_endpoint, tmp_path)
