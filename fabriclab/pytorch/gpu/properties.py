"""What a GPU says about itself. Its memory's size is the topology's, and the use of it is not modelled."""

from __future__ import annotations

import collections
import dataclasses
import uuid
from typing import Any

import torch

from fabriclab.nodes.script.messages import Gpus
from fabriclab.pytorch.gpu import devices
from fabriclab.pytorch.gpu.views import Function, giving, note

_ASSUMED_MEMORY = 80 * 2**30
_NOT_MODELLED = "a GPU's use of memory, its load, power, clock and temperature are not modelled, and read 0"
_GAUGES = (
    "memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached "
    "max_memory_cached device_memory_used memory_usage utilization temperature power_draw clock_rate"
)
_CONTROLS = (
    "empty_cache reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated "
    "reset_max_memory_cached reset_peak_host_memory_stats reset_accumulated_host_memory_stats "
    "set_per_process_memory_fraction _record_memory_history _dump_snapshot _set_allocator_settings"
)


@dataclasses.dataclass(frozen=True)
class Properties:
    """The figures with defaults are assumed, so that a script takes the paths that it would on an H100."""

    name: str
    total_memory: int
    uuid: uuid.UUID
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_multiprocessor: int = 228 * 2**10
    L2_cache_size: int = 50 * 2**20
    # In kHz, as CUDA gives them.
    clock_rate: int = 1_980_000
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def provide_properties(gpus: Gpus) -> None:
    memory = gpus.memory or _ASSUMED_MEMORY

    def properties(device: Any = None) -> Properties:
        ordinal = devices.ordinal_of(device)
        return Properties("fabriclab xPU", memory, uuid.UUID(int=ordinal), pci_bus_id=ordinal)

    functions = dict.fromkeys(_GAUGES.split(), _not_modelled(int))
    functions |= dict.fromkeys(_CONTROLS.split(), giving(None))
    statistics = _not_modelled(lambda: collections.defaultdict(int))
    functions |= {
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "get_device_capability": lambda device=None: (properties(device).major, Properties.minor),
        "get_arch_list": lambda: [f"sm_{Properties.major}{Properties.minor}"],
        "is_bf16_supported": giving(True),
        "is_tf32_supported": giving(True),
        "can_device_access_peer": lambda device, peer_device: properties(device) != properties(peer_device),
        "get_allocator_backend": giving("native"),
        "get_per_process_memory_fraction": giving(1.0),
        "mem_get_info": _not_modelled(lambda: (memory, memory)),
        "memory_stats": statistics,
        "memory_stats_as_nested_dict": _not_modelled(dict),
        "host_memory_stats": statistics,
        "memory_snapshot": _not_modelled(list),
        "_snapshot": _not_modelled(lambda: {"segments": [], "device_traces": []}),
        "memory_summary": giving(_NOT_MODELLED),
        "list_gpu_processes": giving(_NOT_MODELLED),
    }
    vars(torch.cuda).update(functions)
    vars(torch.cuda.memory).update(functions)


def _not_modelled(make: Function) -> Function:
    def read(*_: Any, **__: Any) -> Any:
        note(_NOT_MODELLED)
        return make()

    return read
