"""Holds each description of an algorithm to its coroutine, so that the two cannot drift apart."""

from collections import Counter
from types import ModuleType

import pytest

import fabriclab
from fabriclab.model.frames import NO_BYTES
from fabriclab.nodes.all_ranks import calls
from fabriclab.nodes.collectives import ring
from fabriclab.nodes.collectives.choice import algorithms_of
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.nodes.collectives.phases import catalogue
from fabriclab.nodes.collectives.phases.phase import transfers_in
from fabriclab.nodes.services.base.transfers import Transfers
from fabriclab.transport.endpoint import Endpoint
from tests.support import servers
from tests.traffic import custom

# Groups of 3 and 2, whose ranks take turns.
GROUPS = custom(5, [*(f"nic{rank}-{'ab'[rank % 2]}" for rank in range(5)), "a-b-5"])
PLANES = {"profile": "plain", "shape": {"kind": "single-tier", "xpus": 5, "planes": 3}}
# Leaves of 3, 3 and 1.
TWO_TIERS = {"profile": "plain", "shape": {"kind": "leaf-spine", "xpus": 7, "xpus_per_leaf": 3, "spines": 2}}
# It divides among 5, 7 and 8 ranks, and takes two segments on servers of 3, 3 and 2.
SIZE = 560 * 2**10
UNEVEN_SERVERS = {"ranks": 8}
NO_ENGINES = {"switch.reduce_slots": 0, "scale_up.switch.reduce_slots": 0}


def ends(fabric, sender, receiver):
    """Which tree a small message takes depends on a hash, so all engines count as one."""
    return tuple("engine" if fabric.is_switch(end) else fabric.xpu_of(end) for end in (sender, receiver))


def really_sent(monkeypatch, topology, **options):
    sent = Counter()

    def between_xpus(self, peer, descriptor, payload=NO_BYTES, *rest, send=Transfers.send, **more):
        sent[self._context.address, peer] += len(payload)
        send(self, peer, descriptor, payload, *rest, **more)

    def with_engines(self, peer, descriptor, payload=NO_BYTES, send=Endpoint.send, **more):
        fabric = self._context.fabric
        if fabric.is_switch(peer) or fabric.is_switch(self._context.address):
            sent[ends(fabric, self._context.address, peer)] += len(payload)
        send(self, peer, descriptor, payload, **more)

    with monkeypatch.context() as patch:
        patch.setattr(Transfers, "send", between_xpus)
        patch.setattr(Endpoint, "send", with_engines)
        result = fabriclab.run(topology, fidelity="timing", workers=0, **options)
    return +sent, result


def described(monkeypatch, topology, **options):
    sent = Counter()

    def counting(call, collective, algo):
        phases = list(catalogue.phases_of(call, collective, algo))
        for phase in transfers_in(phases):
            flows = phase.flows
            for sender, receiver, total in zip(flows.senders, flows.receivers, flows.totals, strict=True):
                sent[ends(call.fabric, int(sender), int(receiver))] += total
        return phases

    with monkeypatch.context() as patch:
        patch.setattr(calls, "phases_of", counting)
        result = fabriclab.run(topology, fidelity="flow", **options)
    return +sent, result


def check(monkeypatch, topology, collective=None, size=SIZE, **options):
    if collective:
        kind = COLLECTIVES[collective]
        options["collective"] = collective
        if kind.moves_data:
            options["size"] = size // 14 if collective in ("dispatch", "combine") else size
        if kind.is_rooted:
            options["root"] = 4
    real, in_frames = really_sent(monkeypatch, topology, **options)
    expected, as_flows = described(monkeypatch, topology, **options)
    # Descriptions do not round to whole elements.
    assert dict(expected) == pytest.approx(dict(real), rel=1e-3)
    assert as_flows.algorithms == in_frames.algorithms
    assert as_flows.time_us == pytest.approx(in_frames.time_us, rel=0.2)


def collectives_of(algo):
    return [name for name, kind in COLLECTIVES.items() if algo in algorithms_of(kind)]


@pytest.mark.parametrize(
    ("collective", "algo"),
    [(name, algo) for name, kind in COLLECTIVES.items() for algo in algorithms_of(kind) if algo != "switch"],
)
def test_the_algorithms_of_the_xpus(collective, algo, monkeypatch):
    check(monkeypatch, GROUPS if algo == "hierarchical" else PLANES, collective, algo=algo)


@pytest.mark.parametrize("algo", ["direct", "tree"])
def test_small_sizes_that_take_another_form(algo, monkeypatch):
    check(monkeypatch, PLANES, "allreduce", size=4000, algo=algo)


@pytest.mark.parametrize("topology", [PLANES, TWO_TIERS], ids=["planes", "two tiers"])
@pytest.mark.parametrize("collective", collectives_of("switch"))
def test_the_engines(collective, topology, monkeypatch):
    check(monkeypatch, topology, collective, algo="switch")


@pytest.mark.parametrize("keys", [{}, NO_ENGINES], ids=["engines", "no engines"])
@pytest.mark.parametrize("collective", collectives_of("hierarchical"))
def test_uneven_servers_on_two_networks(collective, keys, monkeypatch):
    check(monkeypatch, servers(9, 3), collective, algo="hierarchical", set=keys, **UNEVEN_SERVERS)


@pytest.mark.parametrize(("algo", "op"), [("ring", "avg"), ("switch", "avg"), ("switch", "sum")])
def test_narrow_types_are_widened_where_they_are_in_frames(algo, op, monkeypatch):
    check(monkeypatch, TWO_TIERS, "allreduce", algo=algo, dtype="fp16", op=op)


@pytest.mark.parametrize("algo", ["direct", "switch", "hierarchical"])
def test_skewed_tokens(algo, monkeypatch):
    params = {"skew": 2, "tokens": 12, "compute": "100ns"}
    check(
        monkeypatch,
        servers(6, 3) if algo == "hierarchical" else PLANES,
        workload="moe",
        algo=algo,
        params=params,
    )


@pytest.mark.parametrize("collective", collectives_of("switch"))
def test_the_fallback_of_the_hosts(collective, monkeypatch):
    """Which rank owns which part depends on a hash, so only the bytes in all can be compared."""
    monkeypatch.setattr("fabriclab.model.trees.GroupTrees.usable", lambda *_: [])
    size = {"size": "40KiB" if collective in ("dispatch", "combine") else "160KiB"}
    options = {"collective": collective, "algo": "switch", **(size if collective != "barrier" else {})}
    real, in_frames = really_sent(monkeypatch, PLANES, **options)
    expected, as_flows = described(monkeypatch, PLANES, **options)
    assert expected.total() == pytest.approx(real.total())
    assert as_flows.time_us == pytest.approx(in_frames.time_us, rel=0.2)


def test_an_algorithm_that_lacks_a_description_is_refused():
    partial = ModuleType("partial")
    partial.allreduce = None
    with pytest.raises(
        TypeError, match=r"describe reduce, broadcast, .* in nodes/collectives/phases/ring.py"
    ):
        catalogue.require_description(ring, partial)
