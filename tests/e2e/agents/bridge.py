"""Runs a command in a new network namespace whose one reachable port leads to a Unix socket.

Usage: unshare --net python bridge.py SOCKET PORT COMMAND...
"""

import contextlib
import fcntl
import resource
import socket
import struct
import subprocess
import sys
import threading

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
BACKLOG = 2048  # `vllm bench serve` opens a thousand connections at once


def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def relay(client, family, address):
    with client, socket.socket(family) as server, contextlib.suppress(OSError):
        server.connect(address)
        threading.Thread(target=copy, args=(client, server), daemon=True).start()
        copy(server, client)


def forward(listener, family, address):
    """Relays each connection to `address`, until the listener is shut down."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with contextlib.suppress(OSError):
        while True:
            client, _ = listener.accept()
            threading.Thread(target=relay, args=(client, family, address), daemon=True).start()


def main(path, port, *command):
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    listener = socket.create_server(("127.0.0.1", int(port)), backlog=BACKLOG)
    threading.Thread(target=forward, args=(listener, socket.AF_UNIX, path), daemon=True).start()
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
