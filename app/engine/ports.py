"""Ports for vLLM, which binds some of them only after the model has loaded."""

import socket

_reservations: list[socket.socket] = []


def reserve_port() -> int:
    """A free port that the kernel will give to no other socket in the meantime. The reservation
    never listens, so a listener that sets SO_REUSEADDR, as ZeroMQ's do, can still bind it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    _reservations.append(reservation)
    return reservation.getsockname()[1]
