"""The test server with a WebSocket echo at /socket, and a client for it. Both take short text frames only."""

import base64
import hashlib
import os
import socket
import sys

_ACCEPT_SALT = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class WebSocket:
    def __init__(self, port):
        self.connection = socket.create_connection(("127.0.0.1", port), timeout=120)
        self.stream = self.connection.makefile("rb")
        key = base64.b64encode(os.urandom(16)).decode()
        headers = f"Host: test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: {key}\r\n"
        self.connection.sendall(f"GET /socket HTTP/1.1\r\n{headers}Sec-WebSocket-Version: 13\r\n\r\n".encode())
        status, *lines = (line.decode().strip() for line in iter(self.stream.readline, b"\r\n"))
        assert " 101 " in status, status
        self.replica = dict(line.split(": ", 1) for line in lines).get("X-Replica")

    def echo(self, text):
        self.connection.sendall(bytes([0x81, 0x80 | len(text), 0, 0, 0, 0]) + text.encode())
        return self.stream.read(self.stream.read(2)[1]).decode()

    def close(self):
        self.stream.close()
        self.connection.close()


def serve_socket(handler):
    headers = handler.headers
    if (headers["Connection"].lower(), headers["Upgrade"]) != ("upgrade", "websocket"):
        return handler.send_error(426)
    accept = base64.b64encode(hashlib.sha1((headers["Sec-WebSocket-Key"] + _ACCEPT_SALT).encode()).digest())
    lines = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    handler.wfile.write(lines + b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")
    while start := handler.rfile.read(6):
        text = bytes(byte ^ start[2 + at % 4] for at, byte in enumerate(handler.rfile.read(start[1] & 0x7F)))
        handler.wfile.write(bytes([0x81, len(text)]) + text)
    handler.close_connection = True
    return None


if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(__file__))
    import completions_server as plain

    class Handler(plain.Handler):
        def do_GET(self):
            return serve_socket(self) if self.path == "/socket" else super().do_GET()

    plain.ARGS = plain.parse_arguments()
    plain.Server((plain.ARGS.host, plain.ARGS.port), Handler).serve_forever()
