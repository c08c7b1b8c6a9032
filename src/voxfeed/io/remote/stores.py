"""Zarr on a server, through tensorstore's own S3 and HTTP drivers."""

import concurrent.futures
import contextlib
import functools
import http
import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.io import paths
from voxfeed.io.files import File
from voxfeed.io.remote import clients
from voxfeed.io.remote.retrying import Failure, retried, timeout
from voxfeed.io.remote.urls import address_of, bucket_and_key
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.windows import Window

_REQUESTS = 256
_SLOWEST_BYTES_A_SECOND = 256 * KIB
_SHARD_INDEX_BYTES = 8 * MIB
_MOST_CHECKSUMS = 2**16
_FAILING_STATUSES = [status for status in http.HTTPStatus if status >= 400]
_PASSING = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "RESOURCE_EXHAUSTED", "UNKNOWN", "INTERNAL")


class _Request(NamedTuple):
    values: Any  # tensorstore's future
    look: concurrent.futures.Future  # at the metadata


class RemoteArray:
    """A copy in another process connects again, with that process's credentials."""

    def __init__(self, name: str, location: str, metadata: dict[str, Any], file: File) -> None:
        self._name, self._location, self._metadata, self._file = name, location, metadata, file
        self._opened: tuple[Any, Any] = (None, None)
        self._begun: dict[tuple, _Request] = {}
        self._beginning = threading.Lock()
        self._checksums: dict[int, int] = {}
        self._checking: concurrent.futures.Future | None = None

    def __reduce__(self) -> tuple:
        return RemoteArray, (self._name, self._location, self._metadata, self._file)

    def begin(
        self, tensorstore: ModuleType, window: Window, is_wanted: Callable[[], bool], until: contextlib.ExitStack
    ) -> None:
        key = _key_of(window)
        with self._beginning, contextlib.suppress(Exception):  # the read meets a fault again, and explains it
            if key not in self._begun and is_wanted():
                until.callback(self._drop, key)
                self._begun[key] = self._request(tensorstore, window)

    def read_into(self, tensorstore: ModuleType, window: Window, out: np.ndarray) -> None:
        key = _key_of(window)
        request = None

        def attempt() -> np.ndarray:
            nonlocal request
            with _as_failures():
                request = self._take(key) or self._request(tensorstore, window)
                try:
                    return request.values.result(timeout=timeout() + out.nbytes / _SLOWEST_BYTES_A_SECOND)
                finally:
                    request.values.cancel()

        try:
            # Not straight into `out`: a request that has timed out might still write there.
            values = retried(self._name, attempt)
        finally:
            if request:
                request.look.result()  # a store that is gone would read as fill values
        self._require_as_before(key, values)
        out[...] = values

    def _take(self, key: tuple) -> _Request | None:
        with self._beginning:
            return self._begun.pop(key, None)

    def _drop(self, key: tuple) -> None:
        if request := self._take(key):
            request.values.cancel()

    def _request(self, tensorstore: ModuleType, window: Window) -> _Request:
        return _Request(self._array(tensorstore)[window].read(), self._begin_check())

    def _begin_check(self) -> concurrent.futures.Future:
        """Looks at the metadata while the chunk is fetched. Reads that overlap share one look."""
        checking = self._checking
        if checking is None or checking.done():
            checking = self._checking = concurrent.futures.Future()
            threading.Thread(target=self._check, args=(checking,), name="voxfeed-fetch", daemon=True).start()
        return checking

    def _check(self, outcome: concurrent.futures.Future) -> None:
        try:
            self._file.check()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    def _require_as_before(self, key: tuple, values: np.ndarray) -> None:
        """tensorstore does not show a chunk's ETag, so a chunk that is fetched again is compared by checksum."""
        from isal import isal_zlib

        if len(self._checksums) >= _MOST_CHECKSUMS:
            self._checksums = {}
        checksum = isal_zlib.crc32(values.reshape(-1).view(np.uint8).data)
        if self._checksums.setdefault(hash(key), checksum) != checksum:
            raise ReadError(f"{self._name}: a chunk was changed after it was first read. Restore it, or open it again.")

    def _array(self, tensorstore: ModuleType) -> Any:
        access = address_of(self._location) if paths.is_web(self._location) else os.getpid()
        if self._opened[0] != access:  # it changes when the URL is signed anew
            is_v3 = self._metadata.get("zarr_format") == 3
            is_sharded = is_v3 and "sharding_indexed" in json.dumps(self._metadata.get("codecs"))
            spec = {
                "driver": "zarr3" if is_v3 else "zarr",
                "kvstore": _kvstore(self._location),
                "metadata": self._metadata,
                "recheck_cached_data": "open",
            }
            context = _context(tensorstore, is_sharded)
            opening = tensorstore.open(spec, open=True, read=True, write=False, assume_metadata=True, context=context)
            self._opened = (access, opening.result())
        return self._opened[1]


def _key_of(window: Window) -> tuple:
    return tuple([(s.start, s.stop) for s in window])


def _kvstore(location: str) -> dict[str, Any]:
    if paths.is_web(location):
        url, headers = address_of(location)
        folder, mark, query = url.partition("?")
        lines = [f"{name}: {value}" for name, value in headers.items()]
        return {"driver": "http", "base_url": f"{folder}/{mark}{query}", "headers": lines}
    bucket, key = bucket_and_key(location)
    s3 = clients.run(location, clients.s3)
    spec = {"driver": "s3", "bucket": bucket, "path": key and key + "/", "aws_credentials": _credentials(s3)}
    # Given an endpoint and a region, tensorstore contacts nothing else. On AWS itself it asks for the bucket's region.
    return spec | ({"endpoint": s3.endpoint.rstrip("/"), "aws_region": s3.region or "us-east-1"} if s3.endpoint else {})


def _credentials(s3: clients.S3) -> dict[str, str]:
    """Points tensorstore to the place where botocore found them."""
    if s3.source in ("shared-credentials-file", "config-file"):
        return {"type": "profile", "profile": s3.profile}
    return {"type": {None: "anonymous", "env": "environment"}.get(s3.source, "default")}


@functools.cache
def _context(tensorstore: ModuleType, is_sharded: bool) -> Any:
    """Without a pool, a shard's index would be fetched again for each chunk in it."""
    resources: dict[str, Any] = {"cache_pool": {"total_bytes_limit": _SHARD_INDEX_BYTES * is_sharded}}
    for driver in ("http", "s3"):
        resources[f"{driver}_request_concurrency"] = {"limit": _REQUESTS}
        resources[f"{driver}_request_retries"] = {"max_retries": 1, "initial_delay": "10ms", "max_delay": "10ms"}
    return tensorstore.Context(resources)


@contextlib.contextmanager
def _as_failures() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Failure(timed_out=True) from None
    except ValueError as error:
        if isinstance(error, ReadError) or not re.match("[A-Z_]+: ", str(error)):
            raise
        raise _failure(str(error)) from None


def _failure(text: str) -> Failure:
    """What follows the first bracket may quote the request's headers and the server's answer."""
    if text.startswith(("PERMISSION_DENIED", "UNAUTHENTICATED")):
        return Failure(status=403 if text.startswith("PERMISSION") else 401)
    if "was ignored by server" in text:
        return Failure("the server ignores Range headers, which a sharded store needs", lasting=True)
    for status in _FAILING_STATUSES:
        if re.search(rf"http_response_code='{status.value}'|attempts failed: {status.phrase}", text):
            return Failure(status=status.value)
    cause = re.sub(r"\?\S*| with body.*", "", text.partition(" [")[0], flags=re.DOTALL)
    return Failure(cause, lasting=not (text.startswith(_PASSING) or "CURL error" in text))
