"""A job cannot reach another's memory. No public call can name it, so these make up a window that does."""

import numpy as np
import pytest

import fabriclab
from fabriclab.core.rng import stable_hash
from fabriclab.model.offload import Combine, Weighted
from fabriclab.model.tenancy import FIRST_KEY
from tests.orchestrator.jobs.support import share
from tests.support import errors, returned

OWNERS_WINDOW = stable_hash(FIRST_KEY, "window 0")


async def owner(xpu):
    memory = np.array([7, 7], np.int64)
    await xpu.window(memory)
    await xpu.compute("20us")
    return memory.tolist()


async def store(window):
    await window.store(0, 1, 9)
    await window.flush()


async def posted_push(window):
    await window.push(0, [(1, [9])], ack="implicit")
    await window.flush()


async def neighbour(xpu):
    window = await xpu.window(np.zeros(2, np.int64))
    window._key, window._members = OWNERS_WINDOW, (0,)
    accesses = {
        "put": lambda: window.put(0, 1, [9]),
        "get": lambda: window.get(0, 1, 1),
        "fetch_add": lambda: window.fetch_add(0, 1, 2),
        "compare_swap": lambda: window.compare_swap(0, 1, 7, 9),
        "load": lambda: window.load(0, 1),
        "store": lambda: store(window),
        "push": lambda: posted_push(window),
    }
    got = await accesses[xpu.params["access"]]()
    return None if got is None else int(np.sum(got))


@pytest.mark.parametrize(
    ("access", "got", "left"),
    [
        ("put", None, 9),
        ("get", 7, 7),
        ("fetch_add", 7, 9),
        ("compare_swap", 7, 9),
        ("load", 7, 7),
        ("store", None, 9),
        ("push", None, 9),
    ],
)
def test_only_the_partition_key_keeps_a_job_out(access, got, left):
    jobs = {
        "a": {"program": owner, "xpus": 1},
        "b": {"program": neighbour, "xpus": 1, "params": {"access": access}},
    }
    refused = share(**jobs, options={"check": False})
    assert (errors(refused), returned(refused)[0]) == ([None, "AccessError"], [7, 7])
    assert refused.ranks[1].error.message == "xpu0 is in another job, and refuses partition key 0x8002"
    # A posted access is refused, and so is the flush after it.
    assert refused.counters.partition_refusals == 1 + (access in ("store", "push"))
    through = share(**jobs, isolation=False)
    assert (returned(through), through.counters.partition_refusals) == ([[7, left], got], 0)


def test_an_engine_fetches_nothing_for_another_job():
    async def through_the_switch(xpu):
        got, engine = np.zeros(1, np.float64), xpu._services.context.fabric.xpus
        question = lambda ticket: Combine(ticket, 1, "fp64", [Weighted(0, OWNERS_WINDOW, 0, 1.0)])  # noqa: E731
        await xpu._services.pulls[0].ask(iter([(engine, question, got)]), "combine", [])

    result = share(
        a={"program": owner, "xpus": 1},
        b={"program": through_the_switch, "xpus": 1},
        options={"check": False},
    )
    assert (errors(result), result.counters.partition_refusals) == ([None, fabriclab.Deadlock.__name__], 1)
