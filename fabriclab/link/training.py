"""One port at bring-up: it greets whatever is at the far end, and the two train the cable.

Both ends ask with a `Hello` until they have heard one. The end with the lower address then leads: it tries
the rates that both have, from the best down. Every request is repeated a bounded number of times.
"""

from __future__ import annotations

from collections import deque
from typing import assert_never

import msgspec

from fabriclab.core.rng import stream
from fabriclab.core.units import US
from fabriclab.link.port import Port
from fabriclab.model.device import NetworkContext
from fabriclab.model.discovery import End, Greeting, Hello, Identity, PortReport, Train, Trained
from fabriclab.model.frames import CONTROL_CLASS, Frame, checksum, control_frame
from fabriclab.model.settings import PortPlan

_TRIES = 32
_RETRY_AFTER = 10 * US
_ATTEMPTS_PER_RATE = 2
# A greeting goes no further than the cable, so it names no destination.
_NO_ADDRESS = -1

_decode = msgspec.msgpack.Decoder(Greeting).decode


class Medium(msgspec.Struct, frozen=True):
    """A cable as a receiver finds it."""

    name: str
    # What a port tries if neither end lists its rates, best first. No port goes above the first.
    rates: tuple[int, ...]
    # No rate above this locks, and an attempt at any other fails with this chance.
    holds: int
    failure: float


class LinkTrainer:
    def __init__(
        self, context: NetworkContext, index: int, plan: PortPlan, identity: Identity, medium: Medium
    ) -> None:
        self.report = PortReport(End(context.address, index))
        self.port = Port(context, index, plan, self._receive)
        self.port.feed_from(self)
        self._context = context
        self._identity = identity
        self._medium = medium
        self._outbox: deque[Frame] = deque()
        self._timer = context.timer(self._repeat)
        self._request: Greeting = Hello(self.report.end, identity, is_answer=False)
        self._tries_left = _TRIES
        self._timer.set(0)

    def pull(self, held_back: int = 0) -> Frame | None:
        return self._outbox.popleft() if self._outbox else None

    def pending(self) -> bool:
        return bool(self._outbox)

    def _send(self, message: Greeting) -> None:
        context = self._context
        body = msgspec.msgpack.encode(message)
        frame = control_frame(
            src=context.address,
            dst=_NO_ADDRESS,
            traffic_class=CONTROL_CLASS,
            size=context.network.transport.header + len(body),
            entropy=0,
            epoch=0,
            header=body,
        )
        self._outbox.append(frame)
        self.port.kick()

    def _repeat(self) -> None:
        if self._tries_left:
            self._tries_left -= 1
            self._send(self._request)
            self._timer.set(self._context.queue.now + _RETRY_AFTER)

    def _receive(self, frame: Frame, _: int) -> None:
        if checksum(frame.header, frame.payload) != frame.crc:
            return
        message: Greeting = _decode(frame.header)
        match message:
            case Hello():
                self._on_hello(message)
            case Train():
                self._send(Trained(message.attempt, self._locks(message)))
            case Trained():
                self._on_trained(message)
            case _:
                assert_never(message)

    def _on_hello(self, hello: Hello) -> None:
        report = self.report
        if not hello.is_answer:
            self._send(Hello(report.end, self._identity, is_answer=True))
        if report.heard:
            return
        report.heard = hello
        report.time = self._context.queue.now
        self._timer.clear()
        if report.end < hello.sender:
            report.shared_rates = self._rates_shared_with(hello.identity)
            self._train(attempt=0)

    def _rates_shared_with(self, far: Identity) -> tuple[int, ...]:
        """The best comes first."""
        listed = [set(end.rates) for end in (self._identity, far) if end.rates is not None]
        shared = set.intersection(*listed) if listed else self._medium.rates
        usable = (rate for rate in shared if rate <= self._medium.rates[0])
        return tuple(sorted(usable, reverse=True))

    def _train(self, attempt: int) -> None:
        rates = self.report.shared_rates
        step = attempt // _ATTEMPTS_PER_RATE
        if step < len(rates):
            self._request = Train(attempt, rates[step])
            self._tries_left = _TRIES
            self._repeat()
        else:
            self._settle(rate=0)

    def _locks(self, train: Train) -> bool:
        """Each attempt has a stream of its own, so a repeated request gets the same answer."""
        medium = self._medium
        seed = self._context.fabric.seed
        if medium.failure and stream(seed, "training", medium.name, train.attempt).random() < medium.failure:
            return False
        return train.rate <= medium.holds

    def _on_trained(self, answer: Trained) -> None:
        asked = self._request
        if self.report.rate is not None or not isinstance(asked, Train) or asked.attempt != answer.attempt:
            return
        if answer.locked:
            self._settle(asked.rate)
        else:
            self._train(asked.attempt + 1)

    def _settle(self, rate: int) -> None:
        """Ends the training. A rate of 0 says that it has failed."""
        self.report.rate = rate
        self.report.time = self._context.queue.now
        self._timer.clear()
