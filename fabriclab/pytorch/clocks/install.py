"""Gives a rank's script its clocks and stores."""

from __future__ import annotations

import atexit
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from fabriclab.pytorch.clocks import stores
from fabriclab.pytorch.clocks.file_waits import FileWaits
from fabriclab.pytorch.clocks.host import Host
from fabriclab.pytorch.clocks.monitored_barrier import monitored_barrier
from fabriclab.pytorch.clocks.time_functions import replace_time_functions
from fabriclab.pytorch.clocks.timed_waits import watch_timed_waits
from fabriclab.pytorch.xpu_connection import XpuConnection


def install_clocks(xpu: XpuConnection) -> None:
    host = Host(xpu)
    stores.FabricStore.host_of_rank = host
    stores.serve_prefix_stores()
    dist.monitored_barrier = c10d.monitored_barrier = monitored_barrier
    c10d._set_pg_timeout = _set_pg_timeout
    if xpu.launch.counts_operations:
        # PyTorch compiles nothing while operators are counted, and `fullgraph` would otherwise fail for that.
        torch.compiler.set_stance("force_eager")
    if xpu.launch.has_host_clock:
        return
    stores.replace_store_classes()
    replace_time_functions(host.clock, xpu.launch.epoch)
    watch_timed_waits(host.clock)
    FileWaits(host).install()
    xpu.catch_up = host.clock.catch_up
    atexit.register(host.clock.catch_up)


def _set_pg_timeout(timeout: timedelta, group: Any = None) -> None:
    if c10d._rank_not_in_group(group):
        raise ValueError("Invalid process group specified")
    (group or c10d._get_default_group()).set_timeout(timeout)
