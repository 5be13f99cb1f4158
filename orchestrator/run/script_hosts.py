"""What the hosts of a script's ranks share outside the fabric: key-value stores, and the order of writes.

The stores are kept here, so they outlive any rank. Requests come as reports, which have one order in every
placement, and a request that has to wait is answered as soon as another has set its key.

Ranks that are woken within a microsecond run side by side, so whether one sees a file that another is writing
would depend on the host. A rank therefore asks for the *floor* before it writes. Every other process then
ends its turn, and the writer takes its next turn alone.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field

from fabriclab.model.management import (
    STORE_ROUND_TRIP,
    EndTurn,
    FailWaits,
    HostAnswer,
    HostRequest,
    RankState,
)
from fabriclab.orchestrator.control.scheduler import Phase
from fabriclab.orchestrator.run.control_plane import ControlPlane


@dataclass
class _Store:
    values: dict[bytes, bytes] = field(default_factory=dict)
    queues: defaultdict[bytes, deque[bytes]] = field(default_factory=lambda: defaultdict(deque))
    # The requests that cannot be answered yet, oldest first.
    waiting: list[HostRequest] = field(default_factory=list)
    # The xPU that has bound each key.
    owners: dict[bytes, int] = field(default_factory=dict)
    # How many have opened it as a file, and how many of those have closed it.
    opened: int = 0
    closed: int = 0

    def has(self, keys: list[bytes]) -> bool:
        return all(key in self.values or self.queues.get(key) for key in keys)

    def is_ready_for(self, request: HostRequest) -> bool:
        match request.op:
            case "get":
                return all(key in self.values for key in request.words)
            case "wait":
                return self.has(request.words)
            case "queue_pop":
                return bool(self.queues.get(request.words[0]))
        return True

    def perform(self, op: str, words: list[bytes]) -> list[bytes]:
        """Raises ValueError for a sum with what is no number."""
        values = self.values
        match op, words:
            case "set", _:
                values.update(zip(words[::2], words[1::2], strict=True))
            case "get", keys:
                return [values[key] for key in keys]
            case "check", keys:
                return [b"%d" % self.has(keys)]
            case "add", [key, amount]:
                values[key] = b"%d" % (int(values.get(key, b"0")) + int(amount))
                return [values[key]]
            case "append", [key, value]:
                values[key] = values.get(key, b"") + value
            case "compare_set", [key, expected, desired]:
                if values.get(key, b"") == expected:
                    values[key] = desired
                return [values.get(key, expected)]
            case "delete", [key]:
                return [] if values.pop(key, None) is None else [key]
            case "keys", _:
                return list(values)
            case "queue_push", [key, value]:
                self.queues[key].append(value)
            case "queue_pop" | "queue_try_pop", [key] if self.queues.get(key):
                return [self.queues[key].popleft()]
            case "queue_len", [key]:
                return [b"%d" % len(self.queues.get(key, ()))]
            case "open", _:
                self.opened += 1
            case "close", [users]:
                self.closed += 1
                # The last of a FileStore's users removes its file.
                if self.closed == self.opened and 0 < int(users) <= self.closed:
                    values.clear()
                    self.queues.clear()
                    self.opened = self.closed = 0
        return []


class ScriptHosts:
    def __init__(self, control_plane: ControlPlane) -> None:
        self._devices = control_plane.devices
        self._control_queue = control_plane.control_queue
        self._rank_table = control_plane.rank_table
        # By job and name.
        self._stores: defaultdict[tuple[int, str], _Store] = defaultdict(_Store)
        # The instant after the last that has been given to a writer.
        self._floor_is_free_at = 0

    def on_request(self, request: HostRequest) -> None:
        if request.op == "floor":
            self._give_floor(request)
            return
        store = self._stores[self._rank_table.job_of[request.address], request.store]
        due = request.time + STORE_ROUND_TRIP
        if request.op == "give_up":
            self._give_up(store, request)
        elif request.op == "bind":
            self._answer(request, due, self._bind(store, request))
        else:
            store.waiting.append(request)
        # One pass will do, since no request that had to wait makes another ready.
        for each in [*store.waiting[-1:], *store.waiting[:-1]]:
            if each.address in self._rank_table.ended and each is not request:
                store.waiting.remove(each)
            elif store.is_ready_for(each):
                store.waiting.remove(each)
                try:
                    self._answer(each, due, store.perform(each.op, each.words))
                except ValueError:
                    self._answer(each, due, [], error="the key's value is not a number")

    def move_on_to_a_timeout(self, states: list[RankState], before: int | None) -> bool:
        """For when nothing else is due. Says whether any script has a timeout to wait for."""
        timeouts = [(state.times_out_at, state.address) for state in states if state.times_out_at]
        if not timeouts:
            return False
        due, xpu = min(timeouts)
        if before is not None and before <= due:
            return False
        # This command does nothing, but the clock has to get to it.
        self._devices.order(xpu, FailWaits({}), delay=max(0, due - self._control_queue.now))
        return True

    def _give_up(self, store: _Store, request: HostRequest) -> None:
        """The timeout of the request with this number has passed. Its answer may be on the way already."""
        for each in store.waiting:
            if (each.address, each.number) == (request.address, request.number):
                store.waiting.remove(each)
                self._answer(each, request.time, [], error="timeout")
                return

    def _bind(self, store: _Store, request: HostRequest) -> list[bytes]:
        """Sets a key that is not set, or whose rank has gone, as a port is bound. Gives the key's value."""
        key, value = request.words
        if key not in store.values or store.owners.get(key) in self._rank_table.ended:
            store.values[key] = value
            store.owners[key] = request.address
        return [store.values[key]]

    def _answer(self, request: HostRequest, due: int, words: list[bytes], error: str | None = None) -> None:
        delay = max(0, due - self._control_queue.now)
        self._devices.order(request.address, HostAnswer(request.number, words, error), delay)

    def _give_floor(self, request: HostRequest) -> None:
        """Each writer gets one picosecond, which an action of the control queue fences on either side."""
        now = self._control_queue.now
        rank_table = self._rank_table
        if self._floor_is_free_at <= now:
            # Ranks tend to be woken at round times, so this is a picosecond later.
            for xpu in rank_table.in_job(rank_table.job_of[request.address], rank_table.running()):
                self._devices.order(xpu, EndTurn(), delay=1)
            self._floor_is_free_at = now + 2
            self._control_queue.at(self._floor_is_free_at, Phase.AUDIT, lambda: None)
        self._answer(request, self._floor_is_free_at, [])
        self._floor_is_free_at += 1
        self._control_queue.at(self._floor_is_free_at, Phase.AUDIT, lambda: None)
