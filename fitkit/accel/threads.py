"""One thread for a tiny network, where waking a second takes longer than the work."""

import threading

import torch

from fitkit.accel.watch import UserCodeWatch

# The bytes of the parameters times those of a batch: an upper bound on the work, even for convolutions.
TINY = 1 << 28


class ThreadLimit:
    """Lowers torch's number of threads for tiny work, and puts it back before any other work."""

    def __init__(self, watch: UserCodeWatch) -> None:
        self._watch = watch
        self._usual: int | None = None
        # A new thread starts with the number that was set last, so only one thread may lower and restore it.
        self._may_lower = threading.current_thread() is threading.main_thread()

    def choose(self, work: int) -> None:
        if work > TINY:
            self.restore()
        elif self._usual is None and self._may_lower:
            self._watch.undo_before_user_code(self.restore)
            self._usual = torch.get_num_threads()
            torch.set_num_threads(1)

    def restore(self) -> None:
        if self._usual is not None:
            torch.set_num_threads(self._usual)
            self._usual = None
