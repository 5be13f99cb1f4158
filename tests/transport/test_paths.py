"""ECMP, spraying and pinned paths."""

import statistics

import pytest

from tests.traffic import FRAME_US, MIB, custom, send

LEAVES = {"shape.kind": "leaf-spine", "shape.xpus": 8, "shape.xpus_per_leaf": 4, "shape.spines": 4}
ACROSS = [(rank, rank + 4, MIB) for rank in range(4)]
ALONE = 256 * FRAME_US


def across_us(paths, seed=0):
    return send(ACROSS, {**LEAVES, "transport.paths": paths}, seed=seed).time_us


@pytest.mark.parametrize("paths", ["spray", "pinned"])
def test_a_permutation_runs_at_full_rate(paths):
    assert across_us(paths) == pytest.approx(ALONE + 9, rel=0.03)


@pytest.mark.slow
def test_under_ecmp_flows_collide_as_balls_do_in_bins():
    fullest = [round((across_us("ecmp", seed) - 9) / ALONE) for seed in range(24)]
    # Of the 256 ways to put four flows on four spines, 24, 180, 48 and 4 have 1, 2, 3 and 4 on the fullest.
    assert statistics.fmean(fullest) == pytest.approx((24 + 2 * 180 + 3 * 48 + 4 * 4) / 256, abs=0.35)
    assert len(set(fullest)) > 1


# A choice of two, and then another. Only the four cables in the middle are slow.
TIERS = custom(
    16,
    [
        *(f"nic{rank}-{'az'[rank // 8]}" for rank in range(16)),
        *(cable for i in "01" for cable in (f"a-m{i}-800", f"t{i}-z-800", f"m{i}-t0", f"m{i}-t1")),
    ],
)


@pytest.mark.slow
def test_equal_hash_seeds_polarise_two_tiers_and_different_ones_do_not():
    flows = [(src, dst, 16 * 4096) for src in range(8) for dst in range(8, 16)]
    settings, on_one_cable = {"transport.paths": "ecmp", "switch.buffer": "8MiB"}, 64 * 16 * FRAME_US
    for seed in range(3):
        assert send(flows, {**settings, "switch.hash_seed": 7}, TIERS, seed=seed).time_us > on_one_cable / 2
        assert send(flows, settings, TIERS, seed=seed).time_us < 0.45 * on_one_cable


@pytest.mark.slow
def test_spraying_steers_away_from_a_congested_path(monkeypatch):
    slow = {
        **LEAVES,
        "overrides": [{"match": "leaf0-spine0", "set": {"rate": "5Gbps"}}],
        "switch.buffer": "8MiB",
    }
    job = [(0, 4, 8 * MIB)], {**slow, "switch.ecn": [0, "16KiB"]}
    steered = send(*job)
    monkeypatch.setattr("fabriclab.transport.paths._SPRAYED_MISSES", 10**9)
    blind = send(*job)
    # Blindly, a quarter of the frames take the path that is twenty times slower.
    assert blind.time_us > 0.95 * 2048 / 4 * 20 * FRAME_US
    assert steered.time_us < blind.time_us / 2 and steered.counters.path_failovers > 0
    # It was the marks that told it, and no frame that was taken for lost.
    assert steered.counters.retransmitted < 20


@pytest.mark.parametrize("paths", ["ecmp", "pinned"])
def test_a_connection_leaves_its_one_path_when_that_goes_silent(paths):
    settings = {**LEAVES, "transport.paths": paths, "manager.detect": "1s"}
    result = send(ACROSS, settings, faults=["blackhole=spine0..2,at=10us"])
    assert result.counters.path_failovers > 0 and result.time_us < 1500
