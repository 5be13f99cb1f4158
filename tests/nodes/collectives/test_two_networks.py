"""`hierarchical` and the automatic choice on fabrics with two networks, against numpy."""

import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import fabriclab
from fabriclab.nodes.collectives import forwarded, pipelined
from fabriclab.nodes.collectives.automatic import chooser_for
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.nodes.job import WORKLOADS
from tests.nodes.collectives.reference import (
    BF16,
    ONLY_MOVED,
    OPS,
    REDUCIBLE,
    REDUCING,
    assert_same,
    expected,
    make_call,
    make_calls,
)
from tests.nodes.collectives.test_moe import Layer
from tests.nodes.collectives.test_two_networks_time import NO_ENGINES, sent_by_nics
from tests.support import HOSTILE, counted, fingerprint, returned, servers

FP32 = np.dtype(np.float32)
TENSORS = [*REDUCING, "broadcast", "allgather", "alltoall"]
LOSSY = HOSTILE | {f"scale_up.{key}": value for key, value in HOSTILE.items()}
# A topology, its keys, and the xPUs of a group in the order of their ranks.
LAYOUTS = {
    "even": (servers(6, 3), {}, range(6)),
    "no engines": (servers(6, 2), NO_ENGINES, range(6)),
    "last server part full": (servers(8, 3), {}, range(8)),
    "uneven, no engines": (servers(7, 3), NO_ENGINES, range(7)),
    "one xPU a server": (servers(3, 1), {}, range(3)),
    "two servers a domain": (servers(8, 2), {"scale_up.xpus": 4}, range(8)),
    "domains across servers": (servers(8, 3), {"scale_up.xpus": [2, 4, 2]}, range(8)),
    "parts of servers, out of order": (servers(9, 3, spines=0), {}, [7, 2, 3, 0, 8, 5, 4]),
    "no rails": ({"shape": {"kind": "single-tier", "xpus": 5}, "scale_up": {"xpus": 3}}, {}, range(5)),
    "real profiles": (servers(8, 4, outer="infiniband", inner="nvlink"), {}, range(8)),
}


@pytest.fixture
def small_segments(monkeypatch):
    """Small tensors then take many segments and pieces. It holds in this process only."""
    monkeypatch.setattr(pipelined, "SHARE_BYTES", 48)
    monkeypatch.setattr(forwarded, "PIECE_BYTES", 64)


async def in_group(members, main, xpu):
    is_member = xpu.rank in members
    group = await xpu.split(0 if is_member else None, key=members.index(xpu.rank) if is_member else 0)
    return await main(group) if group else None


def run_in(layout, main, more_keys=(), **options):
    """The result, and what each of the group's ranks returned."""
    topology, keys, members = LAYOUTS[layout]
    program = partial(in_group, list(members), main)
    result = fabriclab.run(topology, program, set=keys | dict(more_keys), **{"workers": 0, **options})
    return result, [returned(result)[member] for member in members]


def check(layout, calls, more_keys=(), **options):
    result, by_rank = run_in(layout, partial(make_calls, calls), more_keys, **options)
    for call, got in zip(calls, zip(*by_rank, strict=True), strict=True):
        assert_same(list(got), expected(call), str(call), bits=call.collective not in REDUCING)
    return result


def calls_in(layout, shapes, seed=0):
    rng = np.random.default_rng(seed)
    ranks = len(LAYOUTS[layout][2])
    cases = itertools.product(TENSORS, shapes)
    return [make_call(rng, name, "hierarchical", ranks, shape, FP32) for name, shape in cases]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_what_numpy_does(layout, small_segments):
    check(layout, calls_in(layout, [(), (3, 0), (3, 7)]))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["last server part full", "uneven, no engines"])
def test_every_dtype_and_op(layout):
    rng = np.random.default_rng(0)
    make = partial(make_call, rng, algo="hierarchical", ranks=len(LAYOUTS[layout][2]), shape=(5,))
    cases = zip(itertools.product(REDUCIBLE, OPS), itertools.cycle(REDUCING))
    calls = [make(name, dtype=dtype, op=op) for (dtype, op), name in cases]
    calls += [make(name, dtype=dtype) for dtype in ONLY_MOVED for name in ("broadcast", "allgather")]
    check(layout, calls)


@counted(1, 100)
def test_loss_on_both_networks_changes_no_result(count, small_segments):
    for seed, layout in zip(range(count), itertools.cycle(reversed(LAYOUTS))):
        assert check(layout, calls_in(layout, [(40,)], seed), LOSSY, seed=seed).counters.retransmitted


@pytest.mark.slow
def test_placement_changes_nothing():
    calls = calls_in("even", [(7,)])
    packed, spread = (check("even", calls, LOSSY, workers=workers) for workers in (0, 2))
    assert fingerprint(spread) == fingerprint(packed)


@pytest.mark.parametrize("layout", ["even", "uneven, no engines"])
def test_nobody_leaves_a_barrier_before_the_last_has_come(layout):
    async def main(group):
        times = []
        for late in range(group.size):
            await group.compute("1ms" if group.rank == late else 0)
            came = group._services.context.queue.now
            await group.barrier(algo="hierarchical")
            times.append((came, group._services.context.queue.now))
        return times

    times = np.array(run_in(layout, main)[1])
    assert (times[..., 1].min(axis=0) >= times[..., 0].max(axis=0)).all()


@counted(1, 25)
@pytest.mark.parametrize("dead", ["nic1", "upnic4", "upsw0", "upsw*", "tor1"])
def test_what_dies_under_way_changes_no_bit(dead, count, small_segments):
    xs = np.random.default_rng(0).standard_normal((6, 6, 30), np.float32).astype(BF16)

    async def main(xpu):
        x = xs[xpu.rank]
        whole = [await xpu.allreduce(x), await xpu.allgather(x[0]), await xpu.broadcast(x, root=4)]
        return whole, await xpu.reduce_scatter(x), await xpu.reduce(x, root=1)

    healthy = fabriclab.run(servers(), main, workers=0)
    assert len({whole[0].tobytes() for whole, *_ in returned(healthy)}) == 1
    for turn in range(count):
        fault = {"kill": dead, "at": f"{1 + healthy.time_us * turn / (count + 1):.3f}us"}
        result = fabriclab.run(servers(), main, faults=[fault], workers=0)
        assert_same([list(each) for each in returned(result)], [list(each) for each in returned(healthy)])
        assert turn or result.counters.host_fallbacks


@pytest.mark.parametrize("spares", [0, 1])
def test_a_group_goes_on_after_a_shrink(spares):
    async def main(xpu):
        group = xpu
        while True:
            try:
                await group.compute("20us")
                total = await group.allreduce(np.full(9, group.rank))
                return total.tolist(), (await group.allgather(np.array(group.rank))).tolist()
            except fabriclab.PeerUnreachable:
                group = await group.shrink(replace=bool(spares))

    faults = [{"kill": "xpu1", "at": "5us"}]
    result = fabriclab.run(servers(), main, faults=faults, spares=spares, workers=0, check=False)
    # Of six xPUs, one is dead. It is replaced by the spare, or else the group is smaller.
    ranks = 5
    answers = [each for each in returned(result) if each]
    assert answers == [([sum(range(ranks))] * 9, list(range(ranks)))] * ranks
    assert result.algorithms["allreduce"] == ["hierarchical"]


def check_layer(layout, layer, algos=("hierarchical", "hierarchical")):
    def run(_topology, main, set):
        return SimpleNamespace(ranks=[SimpleNamespace(result=each) for each in run_in(layout, main)[1]])

    layer.check(run, algos)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_moe_layer_equals_numpy(layout, small_segments):
    counts = [7, 0, 12, 1, 3, 9, 4, 2][: len(LAYOUTS[layout][2])]
    check_layer(layout, Layer(0, counts, 13, 4, dtype=BF16, skew=0.3, dropped=0.2))


@pytest.mark.parametrize("algos", [("direct", "hierarchical"), ("hierarchical", "switch")], ids="-".join)
@pytest.mark.parametrize("hidden", [0, 6])
def test_dispatch_and_combine_need_not_be_of_one_algorithm(algos, hidden):
    check_layer("even", Layer(1, [3] * 6, 8, 3, hidden=hidden), algos)


@pytest.mark.slow
@pytest.mark.parametrize("with_combine", [False, True])
def test_a_token_crosses_once_to_each_server_that_needs_it(tmp_path, with_combine):
    tokens = np.ones((8, 4096), np.float32)

    async def main(algo, xpu):
        # Each token is for all three xPUs of the next server, and for none of the third.
        first = (xpu.rank // 3 + 1) % 3 * 3
        got = await xpu.dispatch(tokens, [[first, first + 1, first + 2]] * 8, 9, algo=algo)
        if with_combine:
            assert (await xpu.combine(got.tokens, got, np.ones((8, 3)), algo=algo) == 3).all()

    crossings = 2 if with_combine else 1
    for algo, copies in ((None, 1), ("direct", 3)):
        folder = tmp_path / str(copies)
        fabriclab.run(servers(9, 3), partial(main, algo), workers=0, out=folder)
        assert sent_by_nics(folder) == pytest.approx([crossings * copies * tokens.nbytes] * 9, rel=0.06)


@pytest.mark.parametrize("name", [*TENSORS, "dispatch", "combine"])
def test_data_keeps_to_its_rails_in_any_order_of_ranks(name):
    async def main(group):
        x = np.ones((6, 1024), np.float32)
        if name in ("dispatch", "combine"):
            got = await group.dispatch(x, [[rank] for rank in range(6)], 6)
            await group.combine(got.tokens, got, np.ones((6, 1)))
        else:
            await getattr(group, name)(x)

    def relayed(program):
        shuffled = partial(in_group, [4, 0, 2, 3, 1, 5], program)
        return fabriclab.run(servers(spines=0), shuffled, workers=0).counters.relayed_bytes

    assert relayed(main) == relayed(lambda group: group.barrier())


def chosen(topology, members, **options):
    """The algorithm of each call, by collective and size."""

    async def main(group):
        names = {}
        for name, size in itertools.product(COLLECTIVES, [8, 2**15, 2**19, 2**23, 2**30]):
            chooser = chooser_for(group._services.context.fabric, group._members)
            names[f"{name} {size}"] = chooser.choose(COLLECTIVES[name], size)
        return names

    result = fabriclab.run(topology, partial(in_group, list(members), main), workers=0, **options)
    return returned(result)[members[0]]


@pytest.mark.parametrize(
    ("profile", "shape"),
    [
        ("nvlink", {"kind": "single-tier", "planes": 4}),
        ("plain", {"kind": "mesh", "dimensions": 2}),
        ("plain", {"kind": "leaf-spine", "xpus_per_leaf": 3, "spines": 1}),
    ],
)
def test_a_group_inside_a_domain_chooses_as_on_that_fabric_alone(profile, shape):
    both = servers(18, 9, outer="rocev2") | {"scale_up": {"profile": profile, "shape": shape}}
    alone = {"profile": profile, "shape": shape | {"xpus": 9}}
    assert chosen(both, range(9, 18)) == chosen(alone, range(9))


@pytest.mark.parametrize("spines", [0, 1])
def test_one_rank_in_each_server_uses_the_rails_switch_where_it_can(spines):
    topology = servers(9, 3, spines=spines)
    assert chosen(topology, [1, 4, 7])["allreduce 32768"] == "switch"
    assert chosen(topology, [0, 4, 8])["allreduce 8388608"] == ("switch" if spines else "ring")
    assert chosen(topology, [0, 1, 4])["allreduce 8"] == "hierarchical"


@pytest.mark.parametrize("name", sorted(set(WORKLOADS)))
def test_the_built_in_workloads_run(name):
    assert fabriclab.run(servers(4, 2, outer="rocev2", inner="nvlink"), workload=name, workers=0).ok
