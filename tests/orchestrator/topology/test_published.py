"""Figures that others have published, out of the mechanisms. `benchmarks/published.py` measures them."""

import runpy

import pytest

import fabriclab
from tests.support import ROOT

MEASURE = runpy.run_path(str(ROOT / "benchmarks/published.py"))


@pytest.mark.parametrize(("cable", "published"), MEASURE["SUE_BUDGET"].values())
def test_the_latency_budget_of_scale_up_ethernet(cable, published):
    assert MEASURE["one_way_ns"]("sue", cable) == pytest.approx(published, rel=0.05)


@pytest.mark.parametrize(("name", "published"), [("ualink", 0.93), ("rocev2", 0.98), ("nvlink", 370 / 450)])
def test_payload_efficiency(name, published):
    assert MEASURE["efficiency"](name) == pytest.approx(published, abs=0.01)


def test_without_flits_ualink_would_be_more_efficient_than_it_is():
    assert MEASURE["efficiency"]("ualink", {"links.flit": 0}) > 0.945


def test_a_load_over_ualink_is_back_within_a_microsecond():
    assert 2 * MEASURE["one_way_ns"]("ualink") < 1000


def test_a_hop_in_a_ub_mesh_takes_150_ns():
    near, far = (MEASURE["one_way_ns"]("ub-mesh", {"shape.xpus": 4}, peer) for peer in (1, 3))
    assert far - near == pytest.approx(150, rel=0.05)


@pytest.mark.parametrize(("optics", "cost"), [("lpo", 0.7), ("npo", 0.63)])
def test_linear_optics_save_110_ns_a_link_half_the_power_and_a_third_of_the_cost(optics, cost):
    assert MEASURE["against_fro"](optics) == pytest.approx((-110, 0.5, cost), rel=0.01)


@pytest.mark.slow
def test_a_torus_pays_for_every_hop_of_an_alltoall():
    # A frame crosses 32/15 of a 4 x 4 torus's cables on average, and takes that much of its xPU's rate.
    assert 32 / 15 * 0.95 < MEASURE["torus_slowdown"]() < 32 / 15 * 1.3


@pytest.mark.slow
def test_two_planes_avoid_the_polarisation_of_one():
    assert MEASURE["between_segments_us"](planes=1) > 1.5 * MEASURE["between_segments_us"](planes=2)


@pytest.mark.slow
def test_a_dead_tor_halts_a_job_with_one_and_slows_a_job_with_two():
    with pytest.raises(fabriclab.PeerUnreachable):
        MEASURE["dead_tor_slowdown"](tors=1)
    assert 1.1 < MEASURE["dead_tor_slowdown"](tors=2) < 2
