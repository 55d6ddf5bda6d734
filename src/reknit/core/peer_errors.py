"""Tells a worker's own errors from what Gloo, NCCL and torch's store say when a peer has failed.

Some wordings, such as a timeout's, fit both. Such an error evicts no worker, and is never hidden from the user.
"""

import re

_TRANSPORT = re.compile(r"gloo|nccl|Dist(Network|Store|Backend)Error", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"(closed|reset) by (remote )?peer|broken pipe|connection refused|connection was likely closed|socket closed"
    r"|connectFullMesh|remote process exited|ncclRemoteError|communicator was aborted",
    re.IGNORECASE,
)
_UNCLEAR = re.compile(
    r"peer|remote|connection|socket|read error|write ?v? error|network|timeout|timed out"
    r"|abort|called this group off|members disagree|collective has failed",
    re.IGNORECASE,
)


def is_surely_a_peers(error: str) -> bool:
    return bool(_TRANSPORT.search(error) and _PEER_GONE.search(error))


def is_surely_own(error: str) -> bool:
    return not (_PEER_GONE.search(error) or _UNCLEAR.search(error))
