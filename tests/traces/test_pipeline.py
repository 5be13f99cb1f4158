"""SimAI's pipeline. Times are held to the closed form of interleaved 1F1B."""

import html

import pytest

import fabriclab
from fabriclab.api.render.trace_summary import trace_lines
from tests.traces.files import FIDELITIES, alone, counts, layer, replayed, text
from tests.traces.test_text import CALL, SIMAI, SIZE, read

# Each computes for 30 us.
ROWS = [layer(*["10000 NONE 0"] * 3)] * 5


def pipelined(folder, keys, rows=ROWS, xpus=4):
    return text(folder, f"{SIMAI.format(1, 1, 4, xpus)} {keys}", *rows)


def test_stages_send_to_each_other_and_the_bubble_has_its_closed_form(tmp_path):
    path = pipelined(tmp_path, "vpp: 2 ga: 3 pp_comm 131072.0")
    full, timing, flow = (replayed(path, 4, fidelity) for fidelity in FIDELITIES)
    for result in (full, timing, flow):
        trace = result.jobs[0].trace
        assert counts(result) == {"send": (12, 12 * 131072), "recv": (12, 12 * 131072)}
        assert trace.compute_us == pytest.approx(150)
        stage_us = trace.compute_us + trace.exposed_communication_us
        assert trace.bubble_us == pytest.approx(stage_us * (4 - 1) / (3 * 2))
        assert result.time_us == pytest.approx(stage_us + trace.bubble_us, 0.001)
        assert result.counters.wire_bytes > 4 * 12 * 131072
    assert full.time_us == timing.time_us == pytest.approx(flow.time_us, 0.1)


def test_the_bubble_neither_hides_nor_stretches_the_last_gradients(tmp_path):
    path = pipelined(tmp_path, "vpp: 2 ga: 3", [layer(weights=f"0 {CALL}"), *ROWS], xpus=8)
    assert replayed(path, 8).time_us == pytest.approx(150 * 1.5 + alone("allreduce", SIZE, 2))
    assert replayed(path, 8, params={"vpp": 1}).jobs[0].trace.bubble_us == pytest.approx(150)


def test_one_slow_link_slows_every_send_and_so_the_bubble(tmp_path):
    path = pipelined(tmp_path, "vpp: 1 ga: 3 pp_comm: 12500000")
    result = replayed(path, faults=[{"degrade": "nic2-sw0", "set": {"rate": "10Gbps"}, "at": "0us"}])
    # Six sends of 10 ms, and as long again for the bubble. Headers add a little.
    assert 120_000 < result.time_us < 130_000


def test_the_summary_the_report_and_a_replay_have_the_pipeline(tmp_path):
    path = pipelined(tmp_path, "vpp: 1 ga: 2 pp_comm: 64")
    first = fabriclab.run("plain", trace=path, workers=0, out=tmp_path / "run")
    assert "of bubble" in "".join(trace_lines(first.jobs[0].trace))
    assert "the pipeline's bubble" in html.unescape(fabriclab.report(tmp_path / "run").page.read_text())
    assert fabriclab.replay(tmp_path / "run", workers=0).ok


@pytest.mark.parametrize(
    ("keys", "words"),
    [("vpp: 1000 ga: 1000", ":1: ga 1,000 x vpp 1,000 is over"), ("pp_comm: 1e15", ":1: pp_comm: a size of")],
)
def test_a_pipeline_past_the_limits_is_refused(tmp_path, keys, words):
    with pytest.raises(fabriclab.ConfigError, match=words):
        read(pipelined(tmp_path, keys))
