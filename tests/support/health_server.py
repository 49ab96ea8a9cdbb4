#!/usr/bin/python3
"""Stands in for a server: answers every request on --port=N or --port N (8000) with its own PID.

It imports little, since it starts under emulation.
"""

import os
import socket
import sys

words = [word for argument in sys.argv for word in argument.split("=", 1)]
listener = socket.create_server(("", int(words[words.index("--port") + 1]) if "--port" in words else 8000))
print("stand-in: listening", flush=True)
while True:
    connection, _ = listener.accept()
    try:
        with connection, connection.makefile("rb") as request:
            while request.readline().strip():
                pass
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n%d\n" % os.getpid())
    except OSError:
        pass
