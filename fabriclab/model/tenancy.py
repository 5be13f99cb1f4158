"""What devices are told about the jobs that share a fabric."""

from __future__ import annotations

import msgspec

# The partition key (InfiniBand's P_Key) of a job that has the fabric to itself, and of an xPU in no job. As
# in InfiniBand, it matches no key.
NO_KEY = 0
# The top bit of InfiniBand's 16 marks a full member, which every xPU of a job is.
FIRST_KEY = 0x8001


class Tenancy(msgspec.Struct, frozen=True):
    """The partition table. It is empty when one job has the fabric to itself."""

    # By xPU.
    key_of: dict[int, int] = {}
    # By partition key: the class in which engines send to each other for that job.
    class_of: dict[int, int] = {}
    # By engine, and then by partition key.
    reserved_slots: dict[int, dict[int, int]] = {}
    isolated: bool = False

    def key(self, xpu: int) -> int:
        return self.key_of.get(xpu, NO_KEY)

    def admits(self, sender: int, receiver: int) -> bool:
        if not self.isolated:
            return True
        key = self.key(sender)
        return key != NO_KEY and key == self.key(receiver)


class Hold(msgspec.Struct, frozen=True, tag=True):
    """Keeps an xPU's program from running, or lets it go on. The xPU still serves its windows."""

    held: bool
