"""An MSCCL file gives what numpy does, or fails loudly."""

import numpy as np
import pytest

import fabriclab
from tests.nodes.collectives.msccl.files import (
    DOUBLING,
    RING,
    File,
    direct,
    edited,
    fused_ring,
    through_scratch,
)
from tests.support import HOSTILE, fingerprint, returned, run

BOTH = {"inplace": 1, "outofplace": 1}
FILES = {
    "ring": fused_ring(3, instances=2),
    "allreduce": through_scratch("allreduce", 3),
    "reduce_scatter in place": through_scratch("reduce_scatter", 3),
    "reduce_scatter": through_scratch("reducescatter", 3, inplace=0),
    "reduce": through_scratch("reduce", 3, root=1),
    "allgather": direct("allgather", 3, **BOTH),
    "allgather in place": direct("allgather", 3, inplace=1),
    "alltoall": direct("alltoall", 3),
    "broadcast": direct("broadcast", 3, root=1, **BOTH),
    "gather": direct("gather", 3, root=1, **BOTH),
    "scatter": direct("scatter", 3, root=1, **BOTH),
}


@pytest.mark.parametrize("name", FILES)
def test_a_call_gives_what_numpy_does(name, tmp_path):
    """The chunks do not divide a part of 5 x 7, and the second part is empty."""
    algo = FILES[name].save(tmp_path)
    collective = "allreduce" if name == "ring" else name.split()[0]
    inputs = [np.random.default_rng(0).integers(1000, size=(3, 3, *shape)) for shape in ((5, 7), (0,))]
    root = {"root": 1} if collective in ("reduce", "broadcast", "gather", "scatter") else {}

    async def main(xpu):
        return [await getattr(xpu, collective)(x[xpu.rank], algo=algo, **root) for x in inputs]

    for rank, results in enumerate(returned(run(main, 3, workers=0))):
        for got, x in zip(results, inputs, strict=True):
            expected = {
                "allreduce": x.sum(0),
                "reduce": x.sum(0) if rank == 1 else None,
                "reduce_scatter": x.sum(0)[rank],
                "allgather": x,
                "gather": x if rank == 1 else None,
                "alltoall": x[:, rank],
                "broadcast": x[1],
                "scatter": x[1, rank],
            }[collective]
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("name", FILES)
def test_a_job_takes_its_options_from_the_file_and_has_the_same_time_without_data(name, tmp_path):
    algo = FILES[name].save(tmp_path)
    full, timing = (run(algo=algo, size=2400, fidelity=each, workers=0) for each in ("full", "timing"))
    assert (len(full.ranks), full.warnings) == (3, [])
    assert full.time_us == timing.time_us


def test_rccl_counts_the_chunks_of_one_part_of_a_gather(tmp_path):
    file = direct("gather", 3)
    file.heading["nchunksperloop"] = 2
    assert run(algo=file.save(tmp_path), size=240, workers=0).ok


@pytest.mark.parametrize(("algo", "options"), [(RING, {"op": "avg", "dtype": "bf16"}), (DOUBLING, {})])
def test_the_examples_are_right_on_a_bad_fabric(algo, options):
    result = run(algo=algo, size="32KiB", set=HOSTILE, workers=0, **options)
    assert result.counters.retransmitted and not result.warnings


@pytest.mark.slow
def test_a_run_is_the_same_in_any_placement():
    one, other = (run(algo=RING, size="64KiB", set=HOSTILE, workers=workers) for workers in (0, 3))
    assert fingerprint(one) == fingerprint(other)


@pytest.mark.parametrize("size", [3 * 2 * 20_000, 3 * 2 * 70_000])
def test_chunks_that_fill_a_message_travel_one_by_one_and_in_loops(size, tmp_path):
    file = through_scratch("allreduce", 3)
    file.heading["proto"] = "LL"
    assert run(algo=file.save(tmp_path), size=size, set={"library": "nccl"}, workers=0).ok


@pytest.mark.parametrize("fidelity", ["full", "timing"])
@pytest.mark.parametrize(
    ("line", "old", "new", "words"),
    [
        (19, '"rrc"', '"r"', r"leaves input chunk 3 of ranks 1-3 in chunk 3 .* of ranks 0-3"),
        (19, 'srcoff="3"', 'srcoff="2"', r"xml:19: .* reduces input chunk 3 with input chunk 2"),
        # The data would not show this, since a maximum is the same with an input twice.
        (24, '"r"', '"rrc"', r"xml:24: .* counts input chunk 2 of rank \d twice"),
    ],
)
def test_a_file_that_computes_the_wrong_thing(line, old, new, words, fidelity, tmp_path):
    algo = edited(tmp_path, RING, line, old, new)
    with pytest.raises(fabriclab.WrongResult, match=words):
        run(algo=algo, size=64, op="max", fidelity=fidelity, workers=0)


def test_scratch_that_was_never_written_does_not_pass_for_zeros(tmp_path):
    file = fused_ring(2)
    file.add(0, "re", "s5", "o0", to=1, of=1)
    algo = file.save(tmp_path)

    async def main(xpu):
        await xpu.allreduce(np.ones(4), algo=algo)

    with pytest.raises(fabriclab.WrongResult, match=r"xml:7: .* reads scratch chunk 5 before anything"):
        run(main, 2, workers=0)


def test_an_output_that_nothing_writes(tmp_path):
    with pytest.raises(fabriclab.WrongResult, match="no step writes chunk 0 of the 1 in rank 0's output"):
        run(algo=File("allreduce", 1, 1).save(tmp_path), size=8, workers=0)


def test_a_file_for_both_kinds_of_call_must_be_right_for_both(tmp_path):
    file = File("allreduce", 2, 1, **BOTH)
    for rank in (0, 1):
        peer = {"to": 1 - rank, "of": 1 - rank}
        file.add(rank, "s", "i0", **peer)
        file.add(rank, "r", dst="o0", **peer)
        file.add(rank, "re", "i0", "o0", **peer)
    with pytest.raises(fabriclab.WrongResult, match=r"twice.* in a call in place"):
        run(algo=file.save(tmp_path), size=8, workers=0)
    file.heading["inplace"] = 0
    assert run(algo=file.save(tmp_path), size=8, workers=0).ok


def test_a_size_that_msccl_would_not_take_runs_with_a_warning(tmp_path):
    algo = fused_ring(3, minBytes=100, maxBytes=1000).save(tmp_path)
    usual = run(algo=algo, workers=0)
    assert usual.time_us == run(algo=algo, size=996, workers=0).time_us
    with pytest.warns(UserWarning):
        limits, padding = run(algo=algo, size=1004, workers=0).warnings
    assert "only from 100 B to 1000 B" in limits and "a multiple of 12 bytes" in padding


def test_the_parts_of_an_alltoall_must_be_alike_on_every_rank(tmp_path):
    algo = direct("alltoall", 2).save(tmp_path)

    async def main(xpu):
        await xpu.alltoall(np.ones((2, 3 + xpu.rank)), algo=algo)

    with pytest.raises(fabriclab.CollectiveMismatch, match="one shape"):
        run(main, 2, workers=0)


def test_a_dead_rank_is_a_typed_error():
    with pytest.raises(fabriclab.PeerUnreachable):
        run(algo=RING, size="256KiB", faults=["kill=xpu2,at=3us"], workers=0)


@pytest.mark.parametrize(("proto", "wire_share"), [("LL", 2), ("LL128", 128 / 120), ("Simple", 1)])
def test_a_message_pays_the_librarys_costs_for_its_protocol(proto, wire_share, tmp_path):
    """Two ranks swap 30 KB, and each takes that out of its slot. A cost adds just itself to the time."""
    file = File("allgather", 2, 2, inplace=1, proto=proto)
    for rank in (0, 1):
        file.add(rank, "s", "i0", to=1 - rank)
        file.add(rank, "r", dst=f"o{1 - rank}", of=1 - rank)
    algo = file.save(tmp_path)
    name = proto.lower()
    rate = "nccl.ll_rate" if proto == "LL" else "nccl.channel_rate"
    times = ["launch", f"{name}_hop", f"{name}_proxy", *([] if proto == "LL" else [f"{name}_start"])]
    usual = {"library": "nccl", "host.proxy": True, rate: "80Gbps"} | {f"nccl.{key}": "1us" for key in times}

    def time_with(changes):
        return run(algo=algo, size=60_000, set=usual | changes, workers=0).time_us

    base = time_with({})
    for key in times:
        assert time_with({f"nccl.{key}": "3us"}) - base == pytest.approx(2, abs=0.01), key
    # At half the rate, 30 KB take 3 us more. In Simple the sender, too, must have written all of it first.
    assert time_with({rate: "40Gbps"}) - base == pytest.approx(6 if proto == "Simple" else 3, abs=0.01)
    # On a slow cable, each further byte takes its share of the wire, and about 2% for headers.
    slow = usual | {"links.rate": "8Gbps", rate: "8000Gbps"}
    small, large = (run(algo=algo, size=size, set=slow, workers=0).time_us for size in (60_000, 300_000))
    assert 1 < (large - small) / (120 * wire_share) < 1.04


def test_a_long_message_does_not_hold_up_another_thread_blocks_short_one(tmp_path):
    file = File("broadcast", 3, 9, inplace=1)
    file.add(0, "s", "i0", to=1, cnt=9)
    file.add(1, "r", dst="i0", of=0, cnt=9)
    for chunk in range(9):
        file.add(0, "s", f"i{chunk}", to=2, chan=chunk)
        file.add(2, "r", dst=f"i{chunk}", of=0, chan=chunk)
    algo = file.save(tmp_path)

    async def main(xpu):
        await xpu.broadcast(np.ones(9000, np.uint8), algo=algo)
        return xpu.now * 1e6

    slow_blocks = {"library": "nccl", "nccl.channel_rate": "800Mbps"}
    _, long, short = returned(run(main, 3, set=slow_blocks, workers=0))
    # A chunk takes 10 us to be written, and as long to be taken out of its slot.
    assert long - short == pytest.approx(2 * 90 - 2 * 10, abs=1)
