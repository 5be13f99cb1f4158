"""What devices are told about the jobs that share a fabric."""

from __future__ import annotations

import msgspec


class Tenancy(msgspec.Struct, frozen=True):
    pass
