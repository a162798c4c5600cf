"""A port of its own for each distributed run."""

import socket


class PortAllocator:
    """Reserves a MASTER_PORT for each distributed run.

    A run opens its port only after its imports. If the port were not held until then, the kernel could give the same
    one to another run.
    """

    def __init__(self) -> None:
        self._reserved: dict[int, socket.socket] = {}

    def take(self) -> int:
        """Reserves a free port by binding it without listening, and returns it.

        The kernel then offers it to nobody else as a free port. Thanks to SO_REUSEADDR, torch.distributed's TCPStore
        can still listen on it.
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
