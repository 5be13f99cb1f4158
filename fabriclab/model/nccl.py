"""What the ranks are told under `library: nccl`. Times are picoseconds, and rates are bits a second."""

from __future__ import annotations

from enum import StrEnum
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")


class Library(StrEnum):
    """The software that runs collectives."""

    NONE = "none"
    NCCL = "nccl"


class NcclAlgorithm(StrEnum):
    RING = "ring"
    TREE = "tree"
    NVLS = "nvls"
    NVLS_TREE = "nvls-tree"
    PXN = "pxn"

    @property
    def uses_engines(self) -> bool:
        return self in (NcclAlgorithm.NVLS, NcclAlgorithm.NVLS_TREE)


class Protocol(StrEnum):
    """How a receiver learns that data has come: by flags among the data, or by a counter after it."""

    LL = "ll"
    LL128 = "ll128"
    SIMPLE = "simple"


class ByProtocol(msgspec.Struct, Generic[T], frozen=True):
    ll: T
    ll128: T
    simple: T

    def of(self, protocol: Protocol) -> T:
        figure: T = getattr(self, protocol)
        return figure


class NcclCosts(msgspec.Struct, frozen=True, kw_only=True):
    """What the library really takes. The keys under `nccl` say what each is, and `calibrate` fits them."""

    launch: int
    start: ByProtocol[int]
    nvls_start: int
    hop: ByProtocol[int]
    proxy: ByProtocol[int]
    channel_rate: ByProtocol[int]


class Latencies(msgspec.Struct, frozen=True, kw_only=True):
    """What the library believes of one algorithm, in microseconds."""

    once: ByProtocol[float]
    nvlink_hop: ByProtocol[float]
    network_hop: ByProtocol[float]


class Ceilings(msgspec.Struct, frozen=True, kw_only=True):
    """What the library believes of one GPU generation, in GB/s. Lists are for one, two and more nodes."""

    # The paths that its search finds through one node.
    node_paths: int
    ll: list[float]
    # These three are for each path.
    ring_ll128: float
    tree: list[float]
    tree_ll128: list[float]
    # It is 0 for a generation without NVLS.
    nvls_efficiency: float = 0
    # These two are for each head. The first is the highest rate that the search tries for a path.
    nvls_path: float = 0
    nvls_tree: list[float] = []
    does_nvls_tree_dip: bool = False


class Beliefs(msgspec.Struct, frozen=True, kw_only=True):
    """The tables by which the library chooses. They decide what runs, and never how long it takes."""

    ring: Latencies
    tree: Latencies
    posting: ByProtocol[float]
    simple_plateau: float
    nvls_once: float
    nvls_tree_hop: float
    fastest_path: float
    tree_dip: ByProtocol[list[float]]


class Nodes(StrEnum):
    """Which xPUs write into each other's memory themselves, and so make one of the library's nodes."""

    ALL = "all"
    OF_A_DOMAIN = "of a domain"
    NONE = "none"


class NcclSettings(msgspec.Struct, frozen=True, kw_only=True):
    costs: NcclCosts
    beliefs: Beliefs
    ceilings: Ceilings
    nodes: Nodes
    # The payload that an xPU's cables are built to carry inside its node, and out of it.
    node_rate: int
    nic_rate: int
    has_nvls: bool
    # What the user has forced.
    algorithm: NcclAlgorithm | None
    protocol: Protocol | None
    most_channels: int
