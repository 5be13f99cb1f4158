"""A built-in workload's figures from its options and parameters, checked before anything is launched."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.core.units import parse_size, parse_time
from fabriclab.model.job import Incast, Inference, Moe, Permutation, Training, Work
from fabriclab.model.job_options import JobOptions
from fabriclab.numerics.dtypes import FLOATS, item_size, parse_dtype
from fabriclab.orchestrator.jobs.request import whole_elements

T = TypeVar("T")

_MAX_TOP_K = 64
_MAX_SKEW = 10
# Tokens times their experts, over all ranks. A step with this many takes about ten minutes.
_MAX_ROUTES = 2**22


class _Given:
    """Remembers what the workload asked for, so that everything else can be refused."""

    def __init__(self, request: JobOptions, spell: Spelling) -> None:
        self._request = request
        self._spell = spell
        self._params: Mapping[str, Any] = {
            str(key).lower(): value for key, value in (request.get("params") or {}).items()
        }
        self._options_read: list[str] = []
        self._params_read: list[str] = []

    def option(self, key: str, parse: Callable[[Any], T], default: object) -> T:
        self._options_read.append(key)
        with option(self._spell(key)):
            value = self._request.get(key)
            return parse(default if value is None else value)

    def param(self, key: str, parse: Callable[[Any], T], default: object) -> T:
        self._params_read.append(key)
        with option(self._spell("params")), option(key):
            return parse(self._params.get(key, default))

    def count(self, key: str, default: int, most: int) -> int:
        return self.param(key, lambda value: whole_number(value, 1, most), default)

    def dtype(self, default: str) -> str:
        return self.option("dtype", lambda value: parse_dtype(str(value)), default)

    def size(self, default: str, dtype: str = "uint8") -> int:
        return self.option("size", partial(_some_elements, dtype=dtype), default)

    def has_param(self, key: str) -> bool:
        return key in self._params

    def has_option(self, key: str) -> bool:
        return self._request.get(key) is not None

    def refuse(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._spell(key)}: {problem}")

    def refuse_the_rest(self, name: str) -> None:
        for key in ("size", "dtype", "op", "root"):
            if key not in self._options_read and self.has_option(key):
                raise self.refuse(key, f"does not apply to the {name} workload; leave it out")
        for key in self._params:
            if key not in self._params_read:
                mend = suggest(key, self._params_read) if self._params_read else "it takes none"
                if key in ("size", "dtype", "algo", "iters", "root"):
                    mend = f"give {key} as an option of the job"
                raise self.refuse("params", f"the {name} workload has no parameter '{key}'; {mend}")


def _some_elements(value: object, dtype: str) -> int:
    if not (size := whole_elements(parse_size(value), dtype)):
        raise ConfigError("a workload has to move something; use a size such as 64KiB")
    return size


def _skew(value: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (skew := float(str(value))) <= _MAX_SKEW:
            return skew
    raise ConfigError(f"expected a number from 0 (all experts alike) to {_MAX_SKEW}, not {value!r:.60}")


def _moe(given: _Given, ranks: int) -> Moe:
    dtype = given.dtype("bf16")
    if dtype not in FLOATS:
        raise given.refuse("dtype", f"combine adds weighted floats; use {', '.join(FLOATS)}")
    tokens = given.count("tokens", 16, 2**24)
    hidden = given.count("hidden", 1024, 2**24)
    if given.has_option("size"):
        if given.has_param("tokens"):
            raise given.refuse("size", "says how many tokens a rank has, as tokens does; leave one out")
        tokens = given.size("", dtype) // (token := hidden * item_size(dtype))
        if not tokens:
            raise given.refuse("size", f"cannot hold one token; use {token} bytes or more, or lower hidden")
    top_k = given.count("top_k", 2, _MAX_TOP_K)
    experts = given.count("experts", ranks * max(2, -(-top_k // ranks)), 2**20)
    if top_k > experts and given.has_param("top_k"):
        raise given.refuse("params", f"top_k: {top_k} is more than the {experts} experts; lower it")
    if (routes := ranks * tokens * min(top_k, experts)) > _MAX_ROUTES:
        raise given.refuse(
            "size" if given.has_option("size") else "params",
            f"ranks x tokens x top_k is {routes:,}, and may be {_MAX_ROUTES:,}, since each takes its own "
            "message and 1 KiB of memory; use fewer tokens",
        )
    skew = given.param("skew", _skew, 0)
    compute = given.param("compute", parse_time, 0)
    return Moe(dtype, tokens, hidden, experts, min(top_k, experts), skew, compute)


def _training(given: _Given, ranks: int) -> Training:
    dtype = given.dtype("fp32")
    size = given.size("256KiB", dtype)
    elements = size // item_size(dtype)
    buckets = given.count("buckets", min(2, elements), min(elements, 4096))
    return Training(dtype, size, buckets, given.param("compute", parse_time, "12us"))


def _inference(given: _Given, ranks: int) -> Inference:
    dtype = given.dtype("bf16")
    return Inference(
        dtype,
        given.size("8KiB", dtype),
        given.count("layers", 2, 4096),
        given.param("compute", parse_time, "2us"),
        given.param("interval", parse_time, "50us"),
        given.param("target", parse_time, "50us"),
    )


def _incast(given: _Given, ranks: int) -> Incast:
    root = given.option("root", lambda value: whole_number(value, 0, ranks - 1), 0)
    others = max(1, ranks - 1)
    return Incast(given.size("256KiB"), root, given.count("senders", others, others))


def _permutation(given: _Given, ranks: int) -> Permutation:
    return Permutation(given.size("256KiB"))


# Each with its usual number of steps.
_WORKLOADS: dict[str, tuple[Callable[[_Given, int], Work], int]] = {
    "moe": (_moe, 1),
    "training": (_training, 3),
    "inference": (_inference, 10),
    "incast": (_incast, 1),
    "permutation": (_permutation, 1),
}


def read_workload(request: JobOptions, ranks: int, spell: Spelling) -> tuple[Work, int]:
    """What a step does, and how many there are."""
    name = str(request.get("workload")).strip().lower()
    given = _Given(request, spell)
    if name not in _WORKLOADS:
        raise given.refuse(
            "workload", f"'{request.get('workload')}' is not a workload; {suggest(name, _WORKLOADS)}"
        )
    read, usual_iters = _WORKLOADS[name]
    work = read(given, ranks)
    given.refuse_the_rest(name)
    return work, given.option("iters", lambda value: whole_number(value, 0, 10**9), usual_iters)
