"""Single requests through aiohttp and s3fs, on fsspec's event loop. A client's exceptions become Failures."""

import asyncio
import atexit
import contextlib
import os
import urllib.request
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from typing import Any, NamedTuple, TypeVar

from voxfeed.errors import VoxfeedError
from voxfeed.io.paths import is_web
from voxfeed.io.remote.retrying import Failure, timeout
from voxfeed.io.remote.urls import address_of, bucket_and_key
from voxfeed.util.extras import require

T = TypeVar("T")

_CONNECTIONS = 256
_PASSING_CODES = ("RequestTimeout", "SlowDown", "Throttling")
# By process: a fork keeps its parent's clients unused, since closing them would cut the parent's connections.
_clients: dict[tuple, asyncio.Future] = {}


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]  # by lower-case name
    read: Callable[[int], Coroutine[Any, Any, bytes]]


class S3(NamedTuple):
    """What botocore found in the usual places. `source` names where the credentials are from, if there are any."""

    system: Any
    endpoint: str | None
    region: str | None
    source: str | None
    profile: str


def run(name: str, request: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """One try."""
    require("aiohttp" if is_web(name) else "s3fs", name)
    future = asyncio.run_coroutine_threadsafe(request(), require("fsspec.asyn", name).get_loop())
    try:
        return future.result()
    except (Failure, VoxfeedError):
        raise
    except Exception as error:
        raise _failure(error) from None
    finally:
        future.cancel()


@contextlib.asynccontextmanager
async def get(name: str, start: int, stop: int) -> AsyncIterator[Answer]:
    """Asks for a range. The answer is 206, 200 from a server that ignores ranges, or 416 past the end."""
    span = f"bytes={start}-{stop - 1}"
    async with (_get_web if is_web(name) else _get_s3)(name, span) as answer:
        if answer.status not in (200, 206, 416):
            raise Failure(status=answer.status)
        yield answer


async def list_page(name: str, prefix: str, token: str | None) -> dict[str, Any]:
    bucket, _ = bucket_and_key(name)
    client = await (await s3()).system.get_s3(bucket)
    onward = {"ContinuationToken": token} if token else {}
    return await client.list_objects_v2(Bucket=bucket, Prefix=prefix, Delimiter="/", **onward)


async def s3() -> S3:
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return await _client(_connect_s3, hash(settings))


@contextlib.asynccontextmanager
async def _get_web(name: str, span: str) -> AsyncIterator[Answer]:
    import yarl

    address, session = address_of(name), await _client(_connect_web)
    headers = address.headers | {"Range": span, "Accept-Encoding": "identity"}
    async with session.get(yarl.URL(address.url, encoded=True), headers=headers) as response:
        yield Answer(response.status, response.headers, response.content.read)


@contextlib.asynccontextmanager
async def _get_s3(name: str, span: str) -> AsyncIterator[Answer]:
    from botocore.exceptions import ClientError

    bucket, key = bucket_and_key(name)
    if not key:
        raise Failure(status=404)
    client = await (await s3()).system.get_s3(bucket)
    try:
        response = await client.get_object(Bucket=bucket, Key=key, Range=span)
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] != 416:
            raise
        yield Answer(416, {}, lambda _: asyncio.sleep(0, b""))
        return
    described = response["ResponseMetadata"]
    async with response["Body"]:
        yield Answer(described["HTTPStatusCode"], described["HTTPHeaders"], response["Body"].read)


async def _client(connect: Callable[[], Coroutine[Any, Any, T]], *settings: Any) -> T:
    key = (os.getpid(), connect, timeout(), *settings)
    if key not in _clients:
        _clients[key] = asyncio.ensure_future(connect())
    try:
        return await asyncio.shield(_clients[key])
    except Exception:
        _clients.pop(key, None)
        raise


async def _connect_web() -> Any:
    import aiohttp

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
        timeout=aiohttp.ClientTimeout(sock_connect=timeout(), sock_read=timeout()),
        auto_decompress=False,
        read_bufsize=2**16,
        trust_env=bool(urllib.request.getproxies()),  # it costs a thread's call for each request
    )


async def _connect_s3() -> S3:
    import s3fs
    from aiobotocore.session import AioSession

    session = AioSession()
    credentials = await session.get_credentials()
    config = {
        "retries": {"total_max_attempts": 1},
        "connect_timeout": timeout(),
        "read_timeout": timeout(),
        "max_pool_connections": _CONNECTIONS,
        "response_checksum_validation": "when_required",  # an object's checksum is not that of a range
    }
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    system = s3fs.S3FileSystem(
        anon=credentials is None,
        session=session,
        client_kwargs={"region_name": region},
        config_kwargs=config,
        asynchronous=True,
        skip_instance_cache=True,
    )
    url = (await system.set_session()).meta.endpoint_url
    is_usual = url in ("https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com") and "-gov-" not in url
    profile = session.get_config_variable("profile") or "default"
    return S3(system, None if is_usual else url, region, credentials and credentials.method, profile)


def _failure(error: Exception) -> Failure:
    import aiohttp

    kind = type(error).__name__
    if isinstance(response := getattr(error, "response", None), dict) and "Error" in response:
        code, status = response["Error"].get("Code", ""), response["ResponseMetadata"]["HTTPStatusCode"]
        return Failure(code) if code in _PASSING_CODES else Failure("" if code.isdigit() else code, status=status)
    if isinstance(error, TimeoutError) or "Timeout" in kind:
        return Failure(timed_out=True)
    if isinstance(error, aiohttp.ClientError):  # most of these quote the URL, in forms of their own
        lasting = isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL | aiohttp.TooManyRedirects)
        return Failure(f"{kind}: {error}" if isinstance(error, aiohttp.ClientConnectorError) else kind, lasting=lasting)
    passing = isinstance(error, OSError) or any(word in kind for word in ("Connect", "HTTP", "Read", "Response"))
    return Failure(f"{kind}: {error}", lasting=not passing)


@atexit.register
def _close() -> None:
    async def close(client: Any) -> None:
        await (await client.system.set_session() if isinstance(client, S3) else client).close()

    for key, made in list(_clients.items()):
        with contextlib.suppress(Exception):
            if key[0] == os.getpid():
                asyncio.run_coroutine_threadsafe(close(made.result()), made.get_loop()).result(1)
