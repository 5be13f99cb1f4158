"""PyTorch's key-value stores, in virtual time. The orchestrator keeps their contents."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, cast

import torch.distributed as dist

from fabriclab.core.units import SECOND, US
from fabriclab.model.management import STORE_ROUND_TRIP
from fabriclab.pytorch.clocks.helpers import is_main_thread
from fabriclab.pytorch.clocks.host import Host, in_ps

Text = str | bytes

_USUAL_TIMEOUT = timedelta(minutes=5)
# This store has, for each port that is served, the name of the store behind it.
_PORTS = "ports"
_FIRST_FREE_PORT = 49152
# PyTorch's own stores count their users under a key of their own, which `num_keys` includes.
_USERS = "init/"
# After so many checks in vain, each waits for that share of the time so far, so that a long poll is cheap.
_QUICK_CHECKS = 100
# A check that ends this soon after the last had little or nothing before it.
_BACK_TO_BACK = STORE_ROUND_TRIP + US
_OPERATIONS = (
    *("set", "get", "add", "check", "wait", "compare_set", "delete_key", "append", "multi_get", "multi_set"),
    *("num_keys", "list_keys", "queue_push", "queue_pop", "queue_len", "has_extended_api", "clone"),
)


def _bytes(text: Text) -> bytes:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"a store's keys and values are str or bytes, not {type(text).__name__}")
    return text.encode() if isinstance(text, str) else bytes(text)


class FabricStore(dist.Store):
    host_of_rank: ClassVar[Host]

    def __init__(self, name: str, prefix: bytes = b"", root: FabricStore | None = None) -> None:
        """A view with a `prefix` shares the timeout of its `root`."""
        super().__init__()
        self._name = name
        self._prefix = prefix
        self._root = root
        self._original: FabricStore | None = None
        # Of the latest run of checks in vain: the times of the first and the last, and their number.
        self._checks = 0, 0, 0

    def under(self, prefix: str) -> FabricStore:
        return FabricStore(self._name, self._key(f"{prefix}/"), self._root or self)

    def _key(self, key: Text) -> bytes:
        return self._prefix + _bytes(key)

    def _keys(self, keys: Iterable[Text]) -> list[bytes]:
        if isinstance(keys, str | bytes):
            raise TypeError(f"expected a list of keys, not {keys!r}")
        return [self._key(key) for key in keys]

    @property
    def _full_name(self) -> str:
        """Each attempt of a job has stores of its own."""
        return f"{self.host_of_rank.xpu.launch.store_prefix}/{self._name}"

    def _ask(self, op: str, *words: bytes, timeout: timedelta | None = None) -> list[bytes]:
        """A timeout of 0 is none, as in PyTorch."""
        if timeout is None:
            timeout = (self._root or self).timeout
        done = self.host_of_rank.ask(op, self._full_name, words, in_ps(timeout) or None)
        if done.error is None:
            return cast(list[bytes], done.parts)
        keys = ", ".join(f"/{word.decode(errors='replace')}" for word in words)
        if done.error == "timeout":
            milliseconds = timeout // timedelta(milliseconds=1)
            raise dist.DistStoreError(f"wait timeout after {milliseconds}ms, keys: {keys} (in virtual time)")
        raise dist.DistStoreError(f"{op} of {keys}: {done.error}")

    def _on_release(self, op: str, store: FabricStore, word: bytes) -> None:
        weakref.finalize(self, self.host_of_rank.tell, op, store._full_name, [word]).atexit = False

    def set(self, key: Text, value: Text) -> None:
        self._ask("set", self._key(key), _bytes(value))

    def multi_set(self, keys: Sequence[Text], values: Sequence[Text]) -> None:
        pairs = zip(self._keys(keys), map(_bytes, values), strict=True)
        self._ask("set", *itertools.chain.from_iterable(pairs))

    def get(self, key: Text) -> bytes:
        return self._ask("get", self._key(key))[0]

    def multi_get(self, keys: Sequence[Text]) -> list[bytes]:
        return self._ask("get", *self._keys(keys))

    def add(self, key: Text, amount: int) -> int:
        total = int(self._ask("add", self._key(key), b"%d" % amount)[0])
        self._pace(is_in_vain=amount == 0)
        return total

    def append(self, key: Text, value: Text) -> None:
        self._ask("append", self._key(key), _bytes(value))

    def compare_set(self, key: Text, expected_value: Text, desired_value: Text) -> bytes:
        return self._ask("compare_set", self._key(key), _bytes(expected_value), _bytes(desired_value))[0]

    def check(self, keys: Sequence[Text]) -> bool:
        has_all = self._ask("check", *self._keys(keys)) == [b"1"]
        self._pace(is_in_vain=not has_all)
        return has_all

    def _pace(self, *, is_in_vain: bool) -> None:
        """Only checks that follow each other at once are slowed, and not one in each step of training."""
        xpu = self.host_of_rank.xpu
        first, last, count = self._checks
        if not is_in_vain or xpu.now_ps - last > _BACK_TO_BACK:
            first, count = xpu.now_ps, 0
        if count > _QUICK_CHECKS and is_main_thread():
            xpu.sleep(min((xpu.now_ps - first) // _QUICK_CHECKS, SECOND))
        self._checks = first, xpu.now_ps, count + 1

    def wait(self, keys: Sequence[Text], timeout: timedelta | None = None) -> None:
        self._ask("wait", *self._keys(keys), timeout=timeout)

    def delete_key(self, key: Text) -> bool:
        return bool(self._ask("delete", self._key(key)))

    def list_keys(self) -> list[str]:
        keys = [key for key in self._ask("keys") if key.startswith(self._prefix)]
        return [key.removeprefix(self._prefix).decode() for key in keys]

    def num_keys(self) -> int:
        return len(self._ask("keys"))

    def queue_push(self, key: Text, value: Text) -> None:
        self._ask("queue_push", self._key(key), _bytes(value))

    def queue_pop(self, key: Text, block: bool = True) -> bytes:
        items = self._ask("queue_pop" if block else "queue_try_pop", self._key(key))
        if not items:
            raise dist.QueueEmptyError("queue is empty")
        return items[0]

    def queue_len(self, key: Text) -> int:
        return int(self._ask("queue_len", self._key(key))[0])

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> FabricStore:
        copy = FabricStore(self._name, self._prefix)
        copy.set_timeout((self._root or self).timeout)
        # The port or the file stays open for as long as any copy is used.
        copy._original = self
        return copy


def default_store() -> FabricStore:
    return FabricStore("default")


class TCPStore(FabricStore):
    """It opens no socket. The port alone says which store is meant."""

    libuvBackend = True
    agents_port: ClassVar[int]
    _served = itertools.count()

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = _USUAL_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool | None = True,
    ) -> None:
        super().__init__("default")
        self.set_timeout(timeout)
        self.host = host_name
        self.port = port
        # Under torchrun, the agent serves the default store on MASTER_PORT.
        if is_master and port != self.agents_port:
            self._serve(may_share=multi_tenant)
        elif port != self.agents_port:
            self._connect()
        if world_size is not None and world_size > 0:
            self._check_in(world_size, waits=is_master and wait_for_workers)

    def _serve(self, *, may_share: bool) -> None:
        ports = FabricStore(_PORTS)
        self.port = self.port or _FIRST_FREE_PORT + ports.add("free", 1)
        key = b"%d" % self.port
        owner = f"tcp {self.host_of_rank.xpu.launch.rank} "
        name = f"{owner}{next(self._served)}"
        self._name = ports._ask("bind", key, name.encode())[0].decode()
        if self._name == name:
            self._on_release("delete", ports, key)
        elif not (may_share and self._name.startswith(owner)):
            raise dist.DistNetworkError(
                f"The server socket cannot listen on port {self.port}: EADDRINUSE, address already in use"
            )

    def _connect(self) -> None:
        try:
            self._name = FabricStore(_PORTS)._ask("get", b"%d" % self.port, timeout=self.timeout)[0].decode()
        except dist.DistStoreError:
            raise dist.DistNetworkError(
                f"The client socket has timed out after {self.timeout} of virtual time: no rank serves a "
                f"TCPStore on port {self.port}; to reach one outside the job, give --host-clock"
            ) from None

    def _check_in(self, world_size: int, *, waits: bool) -> None:
        if self.add(_USERS, 1) == world_size:
            FabricStore(f"users of {self._name}").set(str(world_size), "")
        if not waits:
            return
        try:
            FabricStore(f"users of {self._name}").wait([str(world_size)], self.timeout)
        except dist.DistStoreError:
            raise dist.DistStoreError(
                f"Timed out after {self.timeout.total_seconds():g} seconds waiting for clients. "
                f"{self.add(_USERS, 0)}/{world_size} clients joined."
            ) from None


class FileStore(FabricStore):
    """Its file stays empty. The path alone says which store is meant."""

    def __init__(self, file_name: str, world_size: int = -1) -> None:
        super().__init__(f"file {os.path.realpath(file_name)!r}")
        self.path = file_name
        Path(file_name).touch()
        self._ask("open")
        self.add(_USERS, 1)
        self._on_release("close", self, b"%d" % world_size)


def serve_prefix_stores() -> None:
    """PyTorch's class hands only some operations on to a store in Python, so ours are called directly."""
    views: weakref.WeakKeyDictionary[Any, FabricStore] = weakref.WeakKeyDictionary()
    make = dist.PrefixStore.__init__

    def make_with_a_view(self: Any, prefix: str, store: Any) -> None:
        make(self, prefix, store)
        inner = store if isinstance(store, FabricStore) else views.get(store)
        if inner is not None:
            views[self] = inner.under(prefix)

    def through_the_view(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
        def operation(self: Any, *arguments: Any, **options: Any) -> Any:
            method = getattr(views[self], name) if self in views else functools.partial(own, self)
            return method(*arguments, **options)

        return operation

    dist.PrefixStore.__init__ = make_with_a_view
    for name in _OPERATIONS:
        if own := getattr(dist.PrefixStore, name, None):
            setattr(dist.PrefixStore, name, through_the_view(name, own))


def replace_store_classes() -> None:
    """Many of PyTorch's modules have imported them by name."""
    TCPStore.agents_port = int(os.environ["MASTER_PORT"])
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]
    for ours in (TCPStore, FileStore):
        theirs = getattr(dist, ours.__name__)
        for module in modules:
            if getattr(module, "__dict__", {}).get(ours.__name__) is theirs:
                setattr(module, ours.__name__, ours)
