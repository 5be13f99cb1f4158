"""A switch's shared buffer, with the dynamic thresholds of Choudhury and Hahne.

Each queue may hold alpha times what is still free. So a lone congested queue gets much of the pool, while n
of them settle at alpha * B / (1 + n * alpha) each, and some room is always left for one that has just begun.
"""

from __future__ import annotations


class BufferPool:
    def __init__(self, size: int, alpha: float) -> None:
        # It can pass the size, since PFC's headroom and the first frame of each queue are reserved on top.
        self.used = 0
        self.resize(size, alpha)

    def resize(self, size: int, alpha: float) -> None:
        self._size = size
        self._alpha = alpha

    @property
    def free(self) -> int:
        return max(0, self._size - self.used)

    @property
    def threshold(self) -> int:
        """The most that one queue, or one ingress port and class, may hold at present."""
        return int(self._alpha * self.free)
