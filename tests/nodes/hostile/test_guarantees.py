"""The hostile schedule keeps every documented guarantee, and a schedule that did not would be caught."""

import asyncio
from functools import partial

import pytest

import fabriclab
from fabriclab.nodes.services.base import transfers
from fabriclab.nodes.xpu.hostile.delays import Lane
from fabriclab.nodes.xpu.hostile.deliveries import Deliveries
from fabriclab.nodes.xpu.hostile.loop import HostileLoop
from tests.nodes.hostile.guarantees import RANKS, program_for
from tests.support import HOSTILE, counted, returned, servers

FABRICS = [
    ("plain", {"shape.xpus": RANKS}),
    ("upn512", {"shape.xpus": RANKS}),
    # Rank 2 is in another server, and reaches rank 1 through a relay.
    (servers(4, 2, spines=0), {}),
    ("plain", {"shape.xpus": RANKS, "switch.reduce_slots": 0, **HOSTILE}),
]


def check_seed(seed):
    topology, keys = FABRICS[seed % len(FABRICS)]
    result = fabriclab.run(
        topology, program_for(seed), set=keys, ranks=RANKS, schedule="hostile", seed=seed, workers=0
    )
    came, left = zip(*returned(result), strict=True)
    assert min(left) >= max(came), "a rank left the barrier before another had come"


@counted(4, 400)
def test_random_programs_see_all_that_is_guaranteed(count):
    for seed in range(count):
        check_seed(seed)


def holding(monkeypatch, service, method, lane):
    """Plants a schedule that holds something back after the service has put it in order."""
    start = Deliveries.__init__

    def faulty_start(self, services, *arguments, **options):
        start(self, services, *arguments, **options)
        act = getattr(getattr(services, service), method)

        def act_late(*given, **keywords):
            self._hold(lane, 0, partial(act, *given, **keywords))

        setattr(getattr(services, service), method, act_late)

    monkeypatch.setattr(Deliveries, "__init__", faulty_start)


def stores_held_after_their_turn(monkeypatch):
    holding(monkeypatch, "loadstore", "_serve_store", Lane.POSTED)


def messages_held_after_their_turn(monkeypatch):
    holding(monkeypatch, "inbox", "_offer", Lane.MESSAGE)


def bytes_held_after_they_are_counted(monkeypatch):
    """The signal and the reply then pass the data."""
    hand_over = Deliveries.from_nic
    write = transfers.write_parts

    def from_nic(self, network, item):
        def write_late(memory, at, parts):
            if not at:
                return write(memory, at, parts)
            self._hold(Lane.POSTED, 0, partial(write, memory, at, parts))
            return at + sum(map(len, parts))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(transfers, "write_parts", write_late)
            hand_over(self, network, item)

    monkeypatch.setattr(Deliveries, "from_nic", from_nic)


def requests_delivered_twice(monkeypatch):
    hold = Deliveries._hold

    def hold_twice(self, lane, peer, deliver):
        for _ in range(2 if lane is Lane.REQUEST and peer < RANKS else 1):
            hold(self, lane, peer, deliver)

    monkeypatch.setattr(Deliveries, "_hold", hold_twice)


def timers_that_run_through_a_stall(monkeypatch):
    monkeypatch.setattr(HostileLoop, "_postpone_timers", lambda *_: None)


def a_stall_of_one_task_alone(monkeypatch):
    monkeypatch.setattr(
        HostileLoop, "linger", lambda self: asyncio.sleep(self._delays.draw(Lane.CALL) / 1e12)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (stores_held_after_their_turn, "had not landed"),
        (messages_held_after_their_turn, "a message passed an earlier one"),
        (bytes_held_after_they_are_counted, "had not landed"),
        (requests_delivered_twice, "did not act exactly once"),
        (timers_that_run_through_a_stall, "changed their order"),
        (a_stall_of_one_task_alone, "changed their order"),
    ],
)
def test_a_fault_in_the_schedule_is_caught(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(0, 100, len(FABRICS)):
            check_seed(seed)
