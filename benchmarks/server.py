"""A folder served on loopback by another process, which answers each request after a delay."""

import asyncio
import os
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path
from typing import Any


class SlowServer:
    """It ends with `close`, or with the process that started it."""

    def __init__(self, folder: Path, latency: float) -> None:
        command = [sys.executable, __file__, str(folder), str(latency)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._process.stdout
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"

    @property
    def bytes_sent(self) -> int:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/sent") as answer:
            return int(answer.read())

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


async def _serve(folder: Path, latency: float) -> None:
    from aiohttp import web

    sent = 0

    async def answer(request: Any) -> Any:
        nonlocal sent
        if request.path == "/sent":
            return web.Response(text=str(sent))
        await asyncio.sleep(latency)
        path = folder / request.path.lstrip("/")
        if ".." in path.parts or not path.is_file():
            return web.Response(status=404)
        data, status = path.read_bytes(), path.stat()
        start, stop, _ = request.http_range.indices(len(data))
        sent += stop - start
        headers = {"ETag": f'"{status.st_mtime_ns}"'}
        if is_part := "Range" in request.headers:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return web.Response(status=206 if is_part else 200, body=data[start:stop], headers=headers)

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()


def _end_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    asyncio.run(_serve(Path(sys.argv[1]), float(sys.argv[2])))
