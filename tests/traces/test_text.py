"""The text workloads of SimAI and ASTRA-sim. Times are held to sums of computing and of lone collectives."""

import pytest

import fabriclab
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import ROOT
from tests.traces.files import FIDELITIES, alone, counts, layer, replayed, text

EXAMPLE = ROOT / "examples/two_layers.txt"
SIZE = 2**20
CALL = f"ALLREDUCE {SIZE}"
SIMAI = "HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: {} ep: {} pp: {} all_gpus: {}"


def read(path, xpus=8, **options):
    topology = load_topology({"profile": "plain", "shape": {"xpus": xpus}})
    return build_job_set({"trace": path, **options}, topology, str).lone_program.trace


def groups(trace):
    return {communicator.name: communicator.groups for communicator in trace.communicators}


def test_every_fidelity_counts_what_the_file_has_and_takes_the_same_time(tmp_path):
    rows = [
        layer("900 ALLGATHER 8192", "800 REDUCESCATTER 0", "700 ALLREDUCE_DP_EP 6", 50),
        layer("600 ALLTOALL_EP 4001", "500 ALLGATHER 1", "400 REDUCESCATTER 16384", 50),
    ]
    path = text(tmp_path, SIMAI.format(2, 2, 1, 8), *rows)
    full, timing, flow = (replayed(path, 8, fidelity, iters=2) for fidelity in FIDELITIES)
    for result in (full, timing, flow):
        trace = result.jobs[0].trace
        assert counts(result) == {
            "allgather": (2, 8193),
            "allreduce": (1, 6),
            "alltoall": (1, 4001),
            "reduce_scatter": (2, 16384),
        }
        assert [row.buffer_bytes for row in trace.collectives] == [8194, 6, 4002, 16384]
        assert (trace.passes, trace.compute_us) == (2, pytest.approx(3.9, abs=0.001))
        assert 2 * (trace.compute_us + trace.exposed_communication_us) == pytest.approx(result.time_us, 0.02)
        assert (
            "0 bytes, which return at once: 1, at line 3 ('layer')" in result.warnings[0] + result.warnings[1]
        )
    assert full.time_us == timing.time_us == pytest.approx(flow.time_us, 0.05)


@pytest.mark.parametrize(
    ("header", "rows", "computing", "exposed_calls"),
    [
        ("MICRO", [layer(weights=f"9000 {CALL}")] * 2, 0, 2),
        # Only the first layer's gradients have nothing left to hide behind, and it has no input gradient.
        ("DATA", [layer("1000 NONE 0", "50000 NONE 0", f"2000 {CALL}")] * 3, 109, 1),
        ("MODEL", [layer(f"1000 {CALL}", f"1000 {CALL}", "50000 NONE 0")] * 2, 104, 2),
        ("DISTRIBUTED_INFERENCE", [layer(f"1000 {CALL}", "7000 NONE 0")] * 2, 2, 2),
        # A transformer waits for its input gradient's collective.
        (
            "HYBRID_TRANSFORMER model_parallel_NPU_group: 4",
            [layer(f"1000 {CALL}", f"1000 {CALL}", "50000 NONE 0")] * 2,
            104,
            4,
        ),
        # The embedding's calls hide behind the bottom MLP, but not behind the top one.
        ("HYBRID_DLRM 1", [layer(f"0 {CALL}", f"0 {CALL}"), layer(*["50000 NONE 0"] * 3), layer()], 150, 0),
        ("HYBRID_DLRM 1", [layer(f"0 {CALL}", f"0 {CALL}"), layer(), layer(*["50000 NONE 0"] * 3)], 150, 2),
    ],
)
def test_each_policy_hides_the_calls_that_it_should(tmp_path, header, rows, computing, exposed_calls):
    result = replayed(text(tmp_path, header, *rows))
    exposed = exposed_calls * alone("allreduce", SIZE)
    assert result.time_us == pytest.approx(computing + exposed, abs=0.01)
    assert result.jobs[0].trace.compute_us == pytest.approx(computing)
    assert result.jobs[0].trace.exposed_communication_us == pytest.approx(exposed, abs=0.01)


def test_the_update_follows_each_call(tmp_path):
    result = replayed(text(tmp_path, "MODEL", layer(f"0 {CALL}", update=7000), layer(update=9000)))
    assert result.time_us == pytest.approx(alone("allreduce", SIZE) + 7)


def test_checkpoints_run_the_forward_pass_again_from_the_one_before(tmp_path):
    rows = [layer(f"{1000 * 2**index} ALLREDUCE {4 * 2**index}") for index in range(5)]
    header = SIMAI.format(4, 1, 1, 4) + " checkpoints: 2 0 2 checkpoint_initiates: 2 1 4"
    result = replayed(text(tmp_path, header, *rows))
    # Layer 0 runs again for layer 1, and layers 2 and 3 for layer 4.
    assert result.jobs[0].trace.compute_us == pytest.approx(31 + 1 + 4 + 8)
    assert counts(result) == {"allreduce": (8, 4 * (31 + 1 + 4 + 8))}


@pytest.mark.parametrize(("format", "whole"), [("simai", SIZE), ("astra-sim", 4 * SIZE)])
def test_an_allgather_has_the_size_that_its_format_means(tmp_path, format, whole):
    result = replayed(text(tmp_path, "MODEL", layer(f"0 ALLGATHER {SIZE}")), params={"format": format})
    assert result.time_us == pytest.approx(alone("allgather", whole))
    assert counts(result) == {"allgather": (1, SIZE)}


def test_groups_lie_in_megatrons_order(tmp_path):
    rows = [layer("0 ALLREDUCE 4", "0 ALLTOALL_EP 4", "0 ALLREDUCE 4"), layer(weights="0 ALLREDUCE_DP_EP 4")]
    found = groups(read(text(tmp_path, SIMAI.format(2, 2, 2, 16) + " pp_comm 12582912.0", *rows), 16))
    assert [len(found[name]) for name in ("tp", "ep", "dp", "dp_ep")] == [8, 8, 4, 8]
    of_rank_9 = {name: next(group for group in each if 9 in group) for name, each in found.items()}
    assert of_rank_9 == {"tp": [8, 9], "ep": [9, 11], "dp": [9, 11, 13, 15], "dp_ep": [9, 13], "pp": [1, 9]}


def test_experts_that_span_the_tensor_groups_are_neighbours(tmp_path):
    path = text(
        tmp_path, SIMAI.format(2, 4, 2, 8), layer("0 ALLREDUCE 4", "0 ALLTOALL_EP 4", "0 ALLREDUCE 4")
    )
    trace = read(path)
    of_rank_5 = {name: next(group for group in each if 5 in group) for name, each in groups(trace).items()}
    assert of_rank_5 == {"tp": [4, 5], "ep": [4, 5, 6, 7], "dp": [5, 7]}
    assert "across the tp groups" in trace.warnings[0]
    assert groups(read(path, ranks=4))["ep"] == [[0, 1], [2, 3]]


def test_each_layer_of_a_customized_workload_has_its_own_groups(tmp_path):
    rows = [layer(f"0 {CALL}") + " HYBRID_DATA_MODEL", layer(f"0 {CALL}") + " HYBRID_MODEL_DATA"]
    path = text(tmp_path, "HYBRID_CUSTOMIZED", *rows)
    trace = read(path, 6, params={"dims": "3x2"})
    assert list(groups(trace).values()) == [[[0, 1, 2], [3, 4, 5]], [[0, 3], [1, 4], [2, 5]]]
    assert not trace.warnings and "taken as 2x3" in read(path, 6).warnings[0]


def test_scaling_is_asked_for_and_shown():
    with pytest.raises(fabriclab.ConfigError, match=r"is for 8 ranks, and the job has 2 xPUs.*ranks=2"):
        replayed(EXAMPLE, 2)
    assert read(EXAMPLE, 16).ranks == 8
    result = replayed(EXAMPLE, 2, ranks=2, params={"size_scale": "1/4", "compute_scale": 2})
    assert result.jobs[0].work == (
        "trace two_layers.txt (sizes times 0.25, computing times 2, scaled from 8 ranks, ep 1 for 2)"
    )
    assert counts(result)["alltoall"] == (2, 65536) and result.jobs[0].trace.compute_us == pytest.approx(300)


@pytest.mark.parametrize(
    "saved",
    [
        lambda clean: b"\xef\xbb\xbf" + clean.replace("\n", "\t\t\r\n\r\n").encode(),
        lambda clean: clean.encode("utf-16"),
        lambda clean: ("Data of our model\n" + clean.lower().replace(": ", ":")).encode(),
        lambda clean: "\n".join(";".join(line.split()) for line in clean.splitlines()).encode(),
        lambda clean: "\n".join(",".join(line.split()) + ",," for line in clean.splitlines()).encode(),
        lambda clean: clean.replace("attention", "self attention 2").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, saved):
    def calls(path):
        return [(op.kind, op.after, op.duration, op.buffer, op.collective) for op in read(path).graphs[0]]

    (tmp_path / "saved").write_bytes(saved(EXAMPLE.read_text()))
    assert calls(tmp_path / "saved") == calls(EXAMPLE)


def test_what_is_not_understood_is_named(tmp_path):
    path = tmp_path / "odd.txt"
    rows = [layer(f"0 {CALL}", "0 NONE 8", name="a\x1b]0;x"), layer().replace("-1", "0"), layer()]
    path.write_text("\n".join(["DATA zero: 3", "2", *rows]))
    warnings = "\n".join(read(path).warnings)
    for words in ("key 'zero'", "from line 5 on", "beside NONE", "reserved field", "DATA has no group"):
        assert words in warnings
    assert "\x1b" not in warnings
    path = text(tmp_path, SIMAI.format(8, 1, 2, 16), layer(weights=f"0 {CALL}"))
    warnings = "\n".join(read(path, 16).warnings)
    assert "no pp_comm" in warnings and "no ga:" in warnings and "group of one rank" in warnings


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([], ":1: the file is empty"),
        (["HYBRID_TRANSFOMER", "1", layer()], ":1: .*did you mean 'HYBRID_TRANSFORMER'"),
        (["DATA", layer()], ":2: expected the number of layers"),
        (["DATA", "2", layer()], ":2: it declares 2 layers and has only 1"),
        (["DATA", "1000000000000", layer()], ":2: the number of layers: .* to 100,000"),
        (["DATA", "1", layer() + " 5"], ":3: a layer has 12 fields, and this has 13"),
        (["DATA", "1", layer("0 BROADCAST 4")], ":3: the forward collective: 'BROADCAST' is unknown"),
        (["DATA", "1", layer(weights="0 ALLREDUCE -4")], ":3: the weight gradient size"),
        (["DATA", "1", layer(weights="0 ALLREDUCE 1,024")], ":3: the weight gradient size"),
        (["DATA", "1", layer(weights="0 ALLREDUCE 1e14")], ":3: a size of .*size_scale"),
        (["DATA", "1", layer("1e20 NONE 0")], ":3: a time is not from"),
        (["HYBRID_DLRM 1", "1", layer()], ":1: the last layer of the bottom MLP: there is no layer 1"),
        (["HYBRID_TRANSFORMER", "1", layer()], ":1: model_parallel_NPU_group: is missing"),
        ([SIMAI.format(3, 1, 1, 8), "1", layer()], ":1: tp 3 does not divide 8 ranks; mend all_gpus"),
        ([SIMAI.format(2, 1, 1, 8) + " checkpoints: 2 0", "1", layer()], ":1: checkpoints: expected a count"),
        ([SIMAI.format(2, 1, 1, 8) + " checkpoint_initiates: 1 0", "1", layer()], "no checkpoint before"),
        (["HYBRID_CUSTOMIZED", "1", layer() + " MICRO"], ":3: 'MICRO' is no policy of a layer"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, lines, words):
    (tmp_path / "bad.txt").write_text("\n".join(lines))
    with pytest.raises(fabriclab.ConfigError, match=words):
        read(tmp_path / "bad.txt")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"params": {"dims": "2x4"}}, "has no parameter 'dims'"),
        ({"params": {"tp": 3}}, "tp 3 does not divide 8 ranks"),
        ({"params": {"size_scale": 0}}, "^params: size_scale: expected a number"),
        ({"size": "1MiB"}, "trace and size belong to different jobs"),
        ({"algo": "mine.py"}, "only the built-in algorithms"),
        ({"algo": "tree"}, "alltoall"),
        ({"trace_groups": "groups.json"}, "only a Chakra trace"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(options, words):
    with pytest.raises(fabriclab.ConfigError, match=words):
        read(EXAMPLE, **options)
