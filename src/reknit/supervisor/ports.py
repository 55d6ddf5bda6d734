"""`MASTER_PORT`, kept from other programs until rank 0 listens on it."""

import socket
import sys

from reknit.errors import UsageError


class MasterPort:
    def __init__(self, fixed: int) -> None:
        """`fixed` is the user's choice, or 0 for a fresh port each time."""
        self._fixed = fixed
        self._holder: socket.socket | None = None

    def renew(self) -> int:
        """Linux gives a bound port to nobody else, but lets a listener that names it in, if both allow reuse."""
        try:
            holder = socket.socket(socket.AF_INET6)  # As torch's store does, so that the port is free for both.
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        except OSError:
            holder = socket.socket(socket.AF_INET)
        try:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(self._fixed))
            holder.bind(("", self._fixed))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        except OSError as error:
            holder.close()
            advice = f"--master-port {self._fixed} (without it, a free one is chosen)" if self._fixed else "any port"
            raise UsageError(f"cannot use {advice}: {error.strerror}") from None
        port: int = holder.getsockname()[1]
        self.close()
        self._holder = holder
        if sys.platform != "linux":
            self.close()
        return port

    def close(self) -> None:
        if self._holder:
            self._holder.close()
