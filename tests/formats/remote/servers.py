"""An HTTP server on loopback that serves a folder, and misbehaves as it is told."""

import contextlib
import hashlib
import http.server
import re
import threading
import urllib.parse


class Web(http.server.ThreadingHTTPServer):
    """`fault(path)` gives None, a status, one with headers, "drop" (no answer), "cut" (half an answer) or "stall".

    `encode` changes a file's bytes, and `edit` the headers that go with them.
    """

    request_queue_size = 512

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda path: None
        self.before_answer = lambda path: None
        self.honours_ranges, self.gives_etags, self.missing = True, True, 404
        self.encode, self.edit = bytes, dict
        self.query = self.authorization = None
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.paths, self.sent = [], 0

    def fail_first(self, count, fault, matching=""):
        """Each path fails so many times, and then works."""
        self.reset()
        self.fault = lambda path: fault if re.search(matching, path) and self.paths.count(path) <= count else None

    def gather(self, count, matching="", patience=20):
        """Holds matching requests until so many wait at once, however slowly they come. Returns an event for that."""
        gathered = threading.Event()
        barrier = threading.Barrier(count, gathered.set, patience)

        def hold(path):
            with contextlib.suppress(threading.BrokenBarrierError):
                if re.search(matching, path) and not gathered.is_set():
                    barrier.wait()
                    barrier.abort()

        self.reset()
        self.before_answer = hold
        return gathered

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # clients hang up on answers that they no longer want


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        with server.lock:
            server.paths.append(path)
            fault = server.fault(path)
        server.before_answer(path)
        server.closing.wait(60 if fault == "stall" else 0)
        file = server.folder / urllib.parse.unquote(path).lstrip("/")
        if fault in ("drop", "stall"):
            self.close_connection = True
        elif isinstance(fault, tuple):
            self._answer(fault[0], b"", fault[1])
        elif server.query not in (None, query) or server.authorization not in (None, self.headers["Authorization"]):
            self._answer(403, f"Refused: {self.path} {self.headers['Authorization']}".encode())
        elif isinstance(fault, int):
            self._answer(fault, f"Failed: {self.path}".encode())
        elif not file.is_file():
            self._answer(server.missing, b"")
        else:
            self._send(server.encode(file.read_bytes()), cut=fault == "cut")

    def _send(self, data, cut):
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'} if self.server.gives_etags else {}
        span = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")
        if not (span and self.server.honours_ranges):
            return self._answer(200, data, self.server.edit(headers), cut)
        start = int(span[1]) if span[1] else max(0, len(data) - int(span[2]))
        stop = min(len(data), int(span[2]) + 1) if span[1] and span[2] else len(data)
        if start >= len(data):
            return self._answer(416, b"")
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self._answer(206, data[start:stop], self.server.edit(headers), cut)

    def _answer(self, status, body, headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with self.server.lock:
            self.server.sent += len(body)
        self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut
