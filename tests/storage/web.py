"""Two web servers that run on threads of the test: one that serves a folder, and a proxy that injects faults."""

import http.client
import random
import re
import socket
import struct
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.storage.waiting import wait_until

READ_FAULTS = ("500", "502", "503", "429", "reset", "cut", "stall", "corrupt")

_CODES = {"500": "InternalError", "503": "SlowDown", "403": "AccessDenied", "409": "ConditionalRequestConflict"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.respond(self)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=(), *, sent=None):
        headers = {"content-length": len(body)} | {key.lower(): value for key, value in dict(headers).items()}
        self.send_response_only(status)
        for key in headers.keys() - {"connection", "transfer-encoding"}:
            self.send_header(key, headers[key])
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])

    def hang_up(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with suppress(OSError):  # Closing is not enough: a forked worker may hold the socket too.
            self.connection.shutdown(socket.SHUT_RDWR)


class WebServer(ThreadingHTTPServer):
    """Calls `respond(handler)` for each request, from the start of a `with` block to its end."""

    request_queue_size = 1024
    block_on_close = False

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.url = respond, f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up and are killed all the time here."""


def serve_file(root, handler):
    path = root / unquote(urlsplit(handler.path).path).lstrip("/")
    if not path.is_file():
        return handler.answer(404)
    found = path.stat()
    headers = {"ETag": f'"{found.st_mtime_ns}"'}
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", handler.headers.get("Range", ""))):
        return handler.answer(200, path.read_bytes(), headers)
    start, stop = int(wanted[1]), min(int(wanted[2] or found.st_size) + 1, found.st_size)
    if start >= stop:
        return handler.answer(416, b"", headers)
    with open(path, "rb") as file:
        file.seek(start)
        content_range = f"bytes {start}-{stop - 1}/{found.st_size}"
        return handler.answer(206, file.read(stop - start), headers | {"Content-Range": content_range})


def error_page(status, code, words=""):
    return status, f"<Error><Code>{code}</Code><Message>{words}</Message></Error>".encode()


@dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    fault: str | None = None
    answered_bytes: int = 0


class FaultyProxy(WebServer):
    """Stands before `upstream`, and keeps a list of `requests`.

    Set `choose` to a function from a `Request` to None or a fault: an HTTP status such as "503", "expired", "reset",
    "cut", "stall", "trickle", "corrupt", or "lost", where the request takes effect but its answer never comes.
    A fault may also be a whole answer, as a status and a body.
    Set `hold_until` to a function, and answers wait until it returns true.
    """

    def __init__(self, upstream):
        super().__init__(self._relay)
        self._upstream, self._closed, self._lock = urlsplit(upstream).netloc, threading.Event(), threading.Lock()
        self.choose = lambda request: None
        self.hold_until = lambda: True
        self.requests = []
        self.delay = 0
        self.headers_of_files = {}
        self.in_flight = 0

    def __exit__(self, *_):
        self._closed.set()
        super().__exit__()

    def inject(self, faults, share, seed=0):
        """Hit that share of requests, each with one of `faults`."""
        dice = random.Random(seed)
        self.choose = lambda request: dice.choice(faults) if dice.random() < share else None

    def fail_next(self, *faults, when=lambda request: True):
        left = list(faults)
        self.choose = lambda request: left.pop(0) if left and when(request) else None

    @property
    def downloaded(self):
        return sum(request.answered_bytes for request in self.requests)

    def _relay(self, handler):
        size = int(handler.headers.get("Content-Length", 0))
        if len(body := handler.rfile.read(size)) < size:
            return handler.hang_up()
        request = Request(handler.command, handler.path, handler.headers)
        try:
            with self._lock:
                self.in_flight += 1
                request.fault = self.choose(request)
                self.requests.append(request)
            return self._answer(handler, request, body)
        finally:
            with self._lock:
                self.in_flight -= 1

    def _answer(self, handler, request, body):
        fault = request.fault or ""
        if isinstance(fault, tuple):
            return handler.answer(*fault)
        if fault == "reset":
            return handler.hang_up()
        if fault == "expired" or fault.isdigit():
            status, code = (400, "ExpiredToken") if fault == "expired" else (int(fault), _CODES.get(fault, "Fault"))
            # S3 quotes the request's credentials in some of its errors.
            said = f"{handler.headers.get('Authorization')} {handler.headers.get('X-Amz-Security-Token')}"
            if "x-ms-version" in handler.headers and fault == "expired":
                status, code = 401, "InvalidAuthenticationInfo"
            return handler.answer(status, f"<Error><Code>{code}</Code><Message>{said}</Message></Error>".encode())
        time.sleep(self.delay)
        wait_until(self.hold_until)
        with closing(http.client.HTTPConnection(self._upstream, timeout=60)) as upstream:
            headers = {key: value for key, value in handler.headers.items() if key.lower() != "expect"}
            upstream.request(handler.command, handler.path, body or None, headers)
            answer = upstream.getresponse()
            content = answer.read()
        if fault == "lost":
            return handler.hang_up()
        # Only a file's content: TLS guards the rest.
        if fault == "corrupt" and request.method == "GET" and _holds_a_file(request, answer) and content:
            content = bytearray(content)
            content[len(content) // 2] ^= 0x10
        if fault not in ("cut", "stall", "trickle"):
            request.answered_bytes = len(content)
            added = self.headers_of_files if _holds_a_file(request, answer) else {}
            return handler.answer(answer.status, content, [*answer.getheaders(), *added.items()])
        handler.answer(answer.status, content, answer.getheaders(), sent=len(content) // 2)
        for at in range(len(content) // 2, len(content) if fault == "trickle" else 0):
            handler.wfile.write(content[at : at + 1])
            if self._closed.wait(0.05):
                break
        if fault == "stall":
            self._closed.wait(60)
        return handler.hang_up()


def _holds_a_file(request, answer):
    return answer.status in (200, 206) and ("?" not in request.path or re.search("alt=media|X-Amz-Sig", request.path))
