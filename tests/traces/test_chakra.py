"""Chakra's execution traces: their files, nodes, groups and messages."""

import gzip
import json
import sys

import pytest

import fabriclab
from fabriclab.orchestrator.traces import chakra_file
from tests.traces.files import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    COLLECTIVE,
    COMPUTE,
    FIDELITIES,
    LOAD,
    METADATA,
    SEND,
    alone,
    call,
    chakra,
    counts,
    encoded,
    node,
    recv,
    replayed,
    send,
)
from tests.traces.test_text import groups, read

SIZE = 2**17


def listing(**members):
    """A metadata node as PyTorch writes it."""
    entries = [
        {"pg_name": name, "ranks": ranks, "group_size": len(ranks) or 4} for name, ranks in members.items()
    ]
    return node(99, METADATA, name="## process_group:init ##", inputs=str([json.dumps(entries)]))


@pytest.mark.parametrize("is_gzipped", [False, True])
def test_a_prefix_a_folder_and_any_one_file_name_the_same_trace(tmp_path, is_gzipped):
    prefix = chakra(tmp_path, *[[call(rank, ALLREDUCE, SIZE)] for rank in range(3)], is_gzipped=is_gzipped)
    trace = read(prefix)
    assert trace.ranks == 3
    assert trace == read(tmp_path) == read(f"{prefix}.") == read(next(tmp_path.glob("job.2.*")))


def test_each_collective_runs_with_checked_data(tmp_path):
    nodes = [call(number, number, 96) for number in range(10)]
    result = replayed(chakra(tmp_path, nodes, nodes, nodes), fidelity="full")
    assert {row.collective: row.buffer_bytes for row in result.jobs[0].trace.collectives} == {
        **dict.fromkeys(["allreduce", "reduce", "scatter", "broadcast", "alltoall"], 96),
        "allgather": 3 * 96,
        "gather": 3 * 96,
        "reduce_scatter": 2 * 96,
        "barrier": 0,
    }
    assert counts(replayed(tmp_path)) == counts(result)


@pytest.mark.parametrize("fidelity", ["full", "flow"])
def test_only_edges_and_the_processors_keep_nodes_apart(tmp_path, fidelity):
    def time_of(*nodes):
        return replayed(chakra(tmp_path, nodes, nodes), 2, fidelity).time_us

    one_call = alone("allgather", 2 * SIZE, 2, fidelity)
    first = node(0, COMPUTE, us=30)
    assert time_of(first, call(1, ALLGATHER, SIZE, [0])) == pytest.approx(30 + one_call)
    assert time_of(first, call(1, ALLGATHER, SIZE, control=[0])) == pytest.approx(30 + one_call)
    # In PyTorch's captures, a control edge names the caller.
    assert time_of(node(0, COMPUTE, us=30, rf_id=7), call(1, ALLGATHER, SIZE, control=[0])) == 30
    assert time_of(first, node(1, COMPUTE, us=20), node(2, COMPUTE, us=40, is_cpu_op=True)) == 50
    # A node that waits does not hold up a later one that is ready.
    waiting = node(1, COMPUTE, [2], us=5)
    assert time_of(waiting, call(2, ALLGATHER, SIZE), node(3, COMPUTE, us=30)) == 35
    assert time_of(call(0, ALLGATHER, SIZE), call(1, ALLGATHER, SIZE)) == pytest.approx(2 * one_call, 0.01)


def test_time_on_the_host_is_neither_computing_nor_exposed(tmp_path):
    nodes = [
        node(0, COMPUTE, us=9, is_cpu_op=True),
        node(1, COMPUTE, [0], us=2),
        call(2, ALLREDUCE, SIZE, [1]),
    ]
    trace = replayed(chakra(tmp_path, nodes)).jobs[0].trace
    assert (trace.compute_us, trace.exposed_communication_us) == pytest.approx((2, alone("allreduce", SIZE)))


def test_operations_take_their_time_at_the_given_rate(tmp_path):
    prefix = chakra(tmp_path, [node(0, COMPUTE, num_ops=10**9)])
    assert replayed(prefix, params={"tflops": 100}).time_us == 10
    assert replayed(prefix, set={"xpu.tflops": 500}).time_us == 2
    assert "num_ops and no duration" in replayed(prefix).warnings[0]


def test_a_ring_whose_ranks_all_send_first_ends_alike_at_every_fidelity(tmp_path):
    def nodes(rank):
        ahead, behind = (rank + 1) % 3, (rank - 1) % 3
        there = [send(0, ahead, SIZE), recv(1, behind, SIZE, [0]), node(2, COMPUTE, [1], us=10 * rank)]
        return [*there, send(3, ahead, 8, [2]), recv(4, behind, 8, [3]), call(5, ALLREDUCE, SIZE, [4])]

    prefix = chakra(tmp_path, *map(nodes, range(3)))
    full, timing, flow = (replayed(prefix, fidelity=fidelity, iters=2) for fidelity in FIDELITIES)
    assert (
        counts(full) == counts(flow) == {"allreduce": (1, SIZE), "recv": (2, SIZE + 8), "send": (2, SIZE + 8)}
    )
    assert full.time_us == timing.time_us == pytest.approx(flow.time_us, 0.02)
    assert flow.time_us > 2 * (20 + alone("allreduce", SIZE, 3))


def test_tags_match_messages_whatever_their_order(tmp_path):
    sender = [send(0, 1, 16, tag=7), send(1, 1, 32, tag=8), send(2, 1, 48, tag=7)]
    receiver = [recv(0, 0, 32, tag=8), recv(1, 0, 16, [0], tag=7), recv(2, 0, 48, tag=7)]
    (received, _) = replayed(chakra(tmp_path, sender, receiver), fidelity="full").jobs[0].trace.collectives
    assert (received.collective, received.bytes, received.bytes_of_all_ranks) == ("recv", 0, 96)


@pytest.mark.parametrize("late", [0, 50])
def test_groups_come_from_metadata_or_from_a_map(tmp_path, late):
    """Ranks that do the same share a graph. With a late one they do not, and only its own group waits."""
    members = {"1": [0, 2], "2": [1, 3]}

    def nodes(rank):
        own_call = call(1, ALLREDUCE, SIZE, [0], pg_name=str(1 + rank % 2))
        return [node(0, COMPUTE, us=late if rank == 3 else 0), own_call]

    prefix = chakra(tmp_path, *[[listing(**members), *nodes(rank)] for rank in range(4)])
    one_call = alone("allreduce", SIZE, 2)
    assert read(prefix).is_shared == (not late)
    result = replayed(prefix, fidelity="full")
    assert [rank.time_us for rank in result.ranks] == pytest.approx([one_call, late + one_call] * 2, 0.1)
    assert result.jobs[0].trace.most_exposed_us == pytest.approx(late + one_call, 0.1)
    chakra(tmp_path, *map(nodes, range(4)))
    with pytest.raises(fabriclab.ConfigError, match=r"job.0.et: node 1 .*ranks of group '1'.*trace_groups"):
        read(prefix)
    (tmp_path / "map.json").write_text(json.dumps(members), encoding="utf-8-sig")
    assert replayed(prefix, trace_groups=tmp_path / "map.json").time_us == pytest.approx(
        late + one_call, 0.02
    )
    (tmp_path / "map.json").rename(tmp_path / "job.groups.json")
    assert read(prefix).ranks == 4


def test_involved_dimensions_choose_groups(tmp_path):
    nodes = [call(0, ALLREDUCE, 8, involved_dim=[1, 0]), call(1, ALLREDUCE, 8, involved_dim=[0, 1])]
    trace = read(chakra(tmp_path, *[nodes] * 6), params={"dims": [2, 3]})
    assert list(groups(trace).values()) == [[[0, 1], [2, 3], [4, 5]], [[0, 2, 4], [1, 3, 5]]]


def test_a_lone_capture_runs_on_all_ranks_of_its_groups(tmp_path):
    assert read(chakra(tmp_path, [call(0, ALLREDUCE, 8, involved_dim=[1])])).ranks == 8
    calls = [call(0, ALLREDUCE, 8, pg_name="0"), call(1, ALLREDUCE, 8, pg_name="1")]
    trace = read(chakra(tmp_path, [listing(**{"0": [], "1": [0, 2]}), *calls]))
    assert list(groups(trace).values()) == [[[0, 1, 2, 3]], [[0, 2], [1, 3]]]
    assert trace.changes == ["rank 0's file on every rank"]
    with pytest.raises(fabriclab.ConfigError, match="not evenly spaced"):
        read(chakra(tmp_path, [listing(**{"0": [], "1": [0, 1, 3]}), *calls]))


def test_cycles_that_the_text_converter_wrote_as_microseconds_are_warned_of(tmp_path):
    prefix = chakra(tmp_path, [node(0, COMPUTE, us=32291, name="COMP_NODE_mlp0_FWD")])
    assert "compute_scale: 0.001" in read(prefix).warnings[0]
    assert not read(prefix, params={"compute_scale": 0.001}).warnings


def test_what_is_not_understood_is_named(tmp_path):
    def nodes(rank):
        return [
            node(0, COLLECTIVE, us=3, is_cpu_op=True, name="c10d::allreduce_", rf_id=1),
            node(1, 12, [0, 77], control=[5, 78]),
            node(2, LOAD, [1], us=4, comm_priority=1),
            call(3, 31, 8),
            node(4, SEND),
            node(5, METADATA),
            call(6, ALLTOALL, 16 + 16 * rank),
        ]

    result = replayed(chakra(tmp_path, nodes(0), nodes(1)), fidelity="full")
    assert result.time_us == 7 and result.jobs[0].trace.collectives[0].buffer_bytes == 24
    expected = [
        "control edges of PyTorch",
        "control edges to absent nodes",
        "data edges to absent nodes",
        "without comm_type or comm_size, which move nothing: 2, the first at job.0.et, node 0 ('c10d::",
        "unknown type 12",
        "attribute 'comm_priority'",
        "loads and stores",
        "unknown comm_type 31",
        "sends and receives without comm_size",
        "list no process groups",
        "alltoalls whose ranks differ",
    ]
    assert len(result.warnings) == len(expected)
    assert [words for words in expected if words not in "\n".join(result.warnings)] == []


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([[send(0, 1, 8)]], r"job.0.et: node 0 \('op'\): it exchanges messages with rank 1"),
        ([[send(0, 1, 8)], [node(0, COMPUTE)]], "rank 1 has no receive for it"),
        ([[send(0, 1, 8, tag=1)], [recv(0, 0, 8)]], "rank 1 has no receive for it"),
        ([[node(0, COMPUTE)], [recv(0, 0, 8)]], "job.1.et: node 0 .*rank 0 has no send for it"),
        ([[send(0, 1, 8)], [recv(0, 0, 9)]], "comm_size: it has 8 bytes, and rank 1's node 0 .* has 9"),
        ([[send(0, 5, 8)], [node(0, COMPUTE)]], "comm_dst: rank 5 has no file"),
        ([[node(0, SEND, comm_size=8)]] * 2, "comm_dst: is missing"),
        ([[call(0, ALLREDUCE, 8)], [call(0, BROADCAST, 8)]], "broadcast of 8 bytes meets rank 0's allreduce"),
        ([[call(0, ALLREDUCE, 8)], [call(0, ALLREDUCE, 4)]], "4 bytes meets rank 0's allreduce of 8"),
        ([[call(0, ALLREDUCE, 8)], [node(0, COMPUTE)]], "rank 1 makes only 0 calls"),
        ([[call(0, ALLREDUCE, -8)]], "node 0 .*-8 bytes"),
        ([[call(0, ALLREDUCE, "8")]], "comm_size: expected a number"),
        (
            [[node(0, COMPUTE, [1]), node(1, COMPUTE, [2]), node(2, COMPUTE, [1])]],
            "node 1 .*depends on itself",
        ),
        ([[node(1, COMPUTE), node(1, COMPUTE)]], "two nodes have the id 1"),
        ([[node(0, COMPUTE, us=2**63)]], "a time is not from"),
        ([[]], "has no node"),
        ([[recv(0, 1 - rank, 8), send(1, 1 - rank, 8, [0])] for rank in (0, 1)], "in a circle"),
        (
            [[call(0, BARRIER, 0), send(1, 1, 8, [0])], [recv(0, 0, 8), call(1, BARRIER, 0, [0])]],
            "in a circle",
        ),
    ],
)
def test_ranks_that_cannot_match_are_refused(tmp_path, ranks, words):
    with pytest.raises(fabriclab.ConfigError, match=words):
        read(chakra(tmp_path, *ranks))


WHOLE = encoded([call(1, ALLREDUCE, 8)])


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "holds no file like"),
        ({"a.0.et": b""}, "is empty"),
        ({"a.0.et": WHOLE[:-3]}, "at byte 8 it is cut short"),
        ({"a.0.et": b"\xff" * 40}, "no Chakra trace"),
        ({"a.0.et": b'{"schema": "1.0.1", "nodes": []}'}, "chakra_converter"),
        ({"a.0.et": encoded([node(1, COMPUTE, name="")])[8:]}, "does not start with Chakra's GlobalMetadata"),
        ({"a.0.et.gz": gzip.compress(WHOLE)[:-9]}, "gzip data is damaged"),
        ({"a.0.et.gz": gzip.compress(bytes(2000))}, "unpacks to more than the limit"),
        ({"a.0.et": WHOLE, "a.2.et": WHOLE}, "none of rank 1"),
        ({"a.0.et": WHOLE, "a.0.et.gz": WHOLE}, "both of rank 0"),
        ({"a.0.et": WHOLE, "b.0.et": WHOLE}, "holds 2 traces; .* 'a' or 'b'"),
        ({"a.0.et": WHOLE, "a.groups.json": b'{"1": [0,]}'}, "a.groups.json:1: is not JSON"),
        ({"a.0.et": WHOLE, "a.groups.json": b'{"1": [0, 0]}'}, "'1': it has a rank twice"),
        ({f"a.{rank}.et": WHOLE for rank in range(9)}, "is for 9 ranks, and the job has 8 xPUs"),
    ],
)
def test_files_that_cannot_be_read_are_refused(tmp_path, monkeypatch, files, words):
    monkeypatch.setattr(chakra_file, "MAX_FILE_BYTES", 1000)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(fabriclab.ConfigError, match=words):
        read(tmp_path)


def test_without_protobuf_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.protobuf", None)
    chakra_file._message_classes.cache_clear()
    with pytest.raises(fabriclab.ConfigError, match=r"pip install 'fabriclab\[chakra\]'"):
        read(chakra(tmp_path, [node(0, COMPUTE)]))
