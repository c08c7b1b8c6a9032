"""Requests through aiohttp and s3fs, on fsspec's event loop. A client's exceptions become Failures."""

import asyncio
import atexit
import contextlib
import os
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from voxfeed.errors import VoxfeedError
from voxfeed.io.paths import is_web
from voxfeed.io.remote.retrying import Failure, retried, timeout
from voxfeed.io.remote.urls import address_of, bucket_and_key, quoted
from voxfeed.memory.sizes import KIB
from voxfeed.util.extras import require

T = TypeVar("T")

PIECE = 256 * KIB  # of an answer, read at once
_CONNECTIONS = 256
_PASSING_CODES = ("RequestTimeout", "SlowDown", "Throttling")
# By process: a fork keeps its parent's clients unused, since closing them would cut the parent's connections.
_clients: dict[tuple, asyncio.Future] = {}
_under_way: dict[tuple, asyncio.Future] = {}


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]  # by lower-case name
    read: Callable[[int], Coroutine[Any, Any, bytes]]


def run(name: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    require("aiohttp" if is_web(name) else "s3fs", name)
    loop = require("fsspec.asyn", name).get_loop()
    future = asyncio.run_coroutine_threadsafe(work(), loop)
    try:
        return future.result()
    finally:
        future.cancel()


async def all_of(works: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """At the same time. The first to fail ends the others."""
    if len(works) == 1:
        return [await works[0]]
    tasks = list(map(asyncio.ensure_future, works))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def shared(key: Hashable, work: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
    """Those who ask for a key while its work is under way wait for the same result."""

    def forget(task: asyncio.Future) -> None:
        del _under_way[own]
        if not task.cancelled():
            task.exception()  # or asyncio would log it, if no one waits any longer

    if (own := (os.getpid(), key)) not in _under_way:
        _under_way[own] = asyncio.ensure_future(work())
        _under_way[own].add_done_callback(forget)
    return asyncio.shield(_under_way[own])


async def persist(name: str, request: Callable[[], Awaitable[T]]) -> T:
    """Tries a request until it works, or raises the error that names `name`."""

    async def attempt() -> T:
        try:
            return await request()
        except (Failure, VoxfeedError):
            raise
        except Exception as error:
            raise _failure(error) from None

    return await retried(name, attempt)


@contextlib.asynccontextmanager
async def get(name: str, span: tuple[int, int] | None = None) -> AsyncIterator[Answer]:
    """One try. The answer is 206, 416 past the end, or 200 without a span and from a server that ignores it."""
    asked = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
    async with (_get_web if is_web(name) else _get_s3)(name, asked) as answer:
        if answer.status not in ((200, 206, 416) if span else (200,)):
            raise Failure(status=answer.status, retry_after=answer.headers.get("retry-after", ""))
        yield answer


def list_page(name: str, prefix: str, token: str | None) -> dict[str, Any]:
    bucket, _ = bucket_and_key(name)
    onward = {"ContinuationToken": token} if token else {}

    async def request() -> dict[str, Any]:
        return await (await _s3(bucket)).list_objects_v2(Bucket=bucket, Prefix=prefix, Delimiter="/", **onward)

    return run(name, lambda: persist(name, request))


async def _s3(bucket: str) -> Any:
    settings = tuple(sorted((name, os.environ[name]) for name in os.environ if name.startswith("AWS_")))
    return await (await _client(_connect_s3, hash(settings))).get_s3(bucket)


@contextlib.asynccontextmanager
async def _get_web(name: str, asked: dict[str, str]) -> AsyncIterator[Answer]:
    import yarl

    address, session = address_of(name), await _client(_connect_web)
    headers = address.headers | asked | {"Accept-Encoding": "identity"}
    async with session.get(yarl.URL(address.url, encoded=True), headers=headers) as response:
        yield Answer(response.status, response.headers, response.content.read)


@contextlib.asynccontextmanager
async def _get_s3(name: str, asked: dict[str, str]) -> AsyncIterator[Answer]:
    from botocore.exceptions import ClientError

    bucket, key = bucket_and_key(name)
    if not key:
        raise Failure(status=404)
    try:
        response = await (await _s3(bucket)).get_object(Bucket=bucket, Key=key, **asked)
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
        return made.result() if (made := _clients[key]).done() else await asyncio.shield(made)
    except Exception:
        _clients.pop(key, None)
        raise


async def _connect_web() -> Any:
    import aiohttp

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
        timeout=aiohttp.ClientTimeout(sock_connect=timeout(), sock_read=timeout()),
        auto_decompress=False,
        requote_redirect_url=False,
        middlewares=[_with_legal_target],
        read_bufsize=2**16,
        trust_env=bool(urllib.request.getproxies()),  # it costs a thread's call for each request
    )


async def _with_legal_target(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """A redirect is followed as it came, so a space in it would break the request's line."""
    if not (target := request.url.raw_path_qs).isascii() or " " in target:
        request.url = type(request.url)(f"{request.url.origin()}{quoted(target)}", encoded=True)
    return await send(request)


async def _connect_s3() -> Any:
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
    await system.set_session()
    return system


def _failure(error: Exception) -> Failure:
    import aiohttp

    kind = type(error).__name__
    if isinstance(response := getattr(error, "response", None), dict) and "Error" in response:
        code, status = response["Error"].get("Code", ""), response["ResponseMetadata"]["HTTPStatusCode"]
        pause = response["ResponseMetadata"].get("HTTPHeaders", {}).get("retry-after", "")
        return Failure(
            "" if code.isdigit() else code, status=0 if code in _PASSING_CODES else status, retry_after=pause
        )
    if isinstance(error, TimeoutError) or "Timeout" in kind:
        return Failure(timed_out=True)
    if isinstance(error, aiohttp.ClientError):  # most of these quote the URL, in forms of their own
        lasting = isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL | aiohttp.TooManyRedirects)
        return Failure(f"{kind}: {error}" if isinstance(error, aiohttp.ClientConnectorError) else kind, lasting=lasting)
    passing = isinstance(error, OSError) or any(word in kind for word in ("Connect", "HTTP", "Read", "Response"))
    return Failure(f"{kind}: {error}", lasting=not passing)


@atexit.register
def _close() -> None:
    async def close(client: Any, is_s3: bool) -> None:
        await (await client.set_session() if is_s3 else client).close()

    for key, made in list(_clients.items()):
        with contextlib.suppress(Exception):
            if key[0] == os.getpid():
                asyncio.run_coroutine_threadsafe(close(made.result(), key[1] is _connect_s3), made.get_loop()).result(1)
