"""Runs a command in a new network namespace whose one reachable port leads to a Unix socket.

Usage: unshare --net python bridge.py SOCKET PORT COMMAND...
"""

import contextlib
import fcntl
import socket
import struct
import subprocess
import sys
import threading

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def forward(listener, path):
    while True:
        inside, _ = listener.accept()
        outside = socket.socket(socket.AF_UNIX)
        outside.connect(path)
        for ends in ((inside, outside), (outside, inside)):
            threading.Thread(target=copy, args=ends, daemon=True).start()


def main(path, port, *command):
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    listener = socket.create_server(("127.0.0.1", int(port)))
    threading.Thread(target=forward, args=(listener, path), daemon=True).start()
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
