"""A port of its own for each distributed run."""

import socket


class PortAllocator:
    """Reserves a port for each distributed run.

    A run binds it only after its imports, so the kernel alone could hand it out twice.
    """

    def __init__(self) -> None:
        self._reserved: dict[int, socket.socket] = {}

    def take(self) -> int:
        """Reserves a free port by binding it without listening.

        The kernel gives it to nobody else, yet torch's store can listen on it.
        """
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port: int = holder.getsockname()[1]
        self._reserved[port] = holder
        return port

    def give_back(self, port: int | None) -> None:
        if port is not None:
            self._reserved.pop(port).close()
