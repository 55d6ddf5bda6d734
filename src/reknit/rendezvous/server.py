"""A TCPStore that belongs to no node."""

import signal

from reknit.errors import UsageError
from reknit.rendezvous import addresses, tcp_child
from reknit.rendezvous.endpoints import Endpoint

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


def serve_until_signal(endpoint: Endpoint) -> None:
    try:
        listener = addresses.listen(endpoint)
    except OSError as error:
        raise UsageError(f"cannot listen at {endpoint}: {error.strerror}") from error
    endpoint = Endpoint(endpoint.host, listener.getsockname()[1])
    # Blocked before torch starts its threads, so that none of them takes the signal.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    _server = tcp_child.serve(listener.detach(), *endpoint)
    print(f"reknit: serving the store at {endpoint}", flush=True)
    signal.sigwait(_STOP_SIGNALS)
