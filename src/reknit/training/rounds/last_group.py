"""The group with which a loop has ended, kept so that the workers can still share an evaluation.

No coordinator watches over it, and a script need not run alike on all workers after its loop. So it is only a shortcut:
at the first failure or difference it is given up for good, and each worker does by itself what is left.
"""

import atexit
import threading
from collections.abc import Callable

from reknit.core.effects import GroupBroken
from reknit.training.comm.group import Group
from reknit.training.rounds import outputs

_PATIENCE_OF_THE_LEAD_S = 30.0
"""The others may wait long for a lead that saves a model. But the lead may be the only one that evaluates."""


class LastGroup:
    def __init__(self, group: Group, *, is_lead: bool) -> None:
        group.close_device()
        self._group = group
        self._is_lead = is_lead
        atexit.register(self.close)

    @property
    def is_open(self) -> bool:
        return not self._group.is_broken

    def agrees_on(self, call: str, checksum: int) -> bool:
        """Whether all workers have come to this call with this checksum."""
        timer = threading.Timer(_PATIENCE_OF_THE_LEAD_S, self._group.abort)
        timer.daemon = True
        if self._is_lead:
            timer.start()
        answers = self.map(call, lambda group: str(checksum).encode())
        timer.cancel()
        if len(set(answers)) != 1:
            self.close()
        return self.is_open

    def map(self, call: str, compute: Callable[[Group], bytes]) -> list[bytes]:
        """What `compute` gives on each worker, in rank order. It is empty if the group is given up."""
        try:
            self._group.check()
            self._group.label = call
            return outputs.all_gather(self._group, compute(self._group), call)
        except BaseException as error:
            self.close()
            if not isinstance(error, GroupBroken):
                raise
            return []

    def close(self) -> None:
        self._group.close()
        atexit.unregister(self.close)
