"""A party between client and server, which records every exchange and may tamper with replies."""

import contextlib
import http.server
import threading
from typing import NamedTuple


class Exchange(NamedTuple):
    client_port: int
    path: str
    head: bytes
    request: bytes
    reply: bytes


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        relay = self.server
        request = self.rfile.read(int(self.headers.get("content-length", 0)))
        reply = relay.target.request(
            self.command, self.path, content=request, headers=dict(self.headers)
        )
        head = self.raw_requestline + bytes(self.headers)
        relay.exchanges.append(
            Exchange(self.client_address[1], self.path, head, request, reply.content)
        )
        parts = {"status": reply.status_code, "headers": dict(reply.headers), "body": reply.content}
        parts |= relay.tamper(self.path, reply.content) or {}
        self.send_response_only(parts["status"])
        headers, body = parts["headers"], parts["body"]
        headers = {name: value for name, value in headers.items() if name != "content-length"}
        if (framing := parts.get("framing", "length")) == "length":
            headers["content-length"] = len(body)
        elif framing == "chunks":
            headers["transfer-encoding"] = "chunked"
            body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        else:
            self.close_connection = True
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = forward

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


@contextlib.contextmanager
def relay_to(target):
    """Set `tamper` to a function from a path and a reply's body to the parts to replace.

    They are the status, the headers, the body, and its framing: "length", "chunks" or "close".
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as relay:
        relay.target, relay.exchanges, relay.tamper = target, [], lambda path, body: None
        relay.url = f"http://127.0.0.1:{relay.server_port}"
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
