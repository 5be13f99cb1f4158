"""The PFC watchdog under a storm of pauses."""

import pytest

import fabriclab
from tests.support import events, write
from tests.traffic import FRAME_US, MIB, PLAIN

PFC = {"shape.xpus": 3, "links.flow_control": "pfc", "switch.pause_above": "32KiB"}
WATCHED = PFC | {"qos.watchdog": "50us", "transport.give_up": "1ms"}
ALONE_US = 512 * FRAME_US


def storm(tmp_path, keys, *spells):
    """Rank 0 sends to rank 1, whose NIC storms, and to rank 2, the bystander."""
    flows = write(tmp_path, "f.csv", f"src,dst,size\n0,1,{MIB}\n0,2,{2 * MIB}\n")
    faults = [f"degrade=nic1->sw0,storm=true,{spell}" for spell in spells]
    return fabriclab.run(PLAIN, flows=flows, set=keys, faults=faults, check=False)


def test_a_storm_that_is_shorter_than_the_detection_time_drops_nothing(tmp_path):
    result = storm(tmp_path, WATCHED, "at=10us,duration=40us")
    assert result.ok and result.counters.congestion_drops == result.counters.watchdog_trips == 0


def test_in_a_lasting_storm_it_trips_once_and_the_bystander_loses_one_detection_time(tmp_path):
    result = storm(tmp_path, WATCHED, "at=10us,duration=700us")
    assert result.ok and result.counters.watchdog_trips == 1
    assert ALONE_US + 40 < result.flows[1].end_us < ALONE_US + 50 + 45
    assert 710 < result.flows[0].end_us < 710 + 256 * FRAME_US + 20


def test_without_it_the_bystander_waits_for_the_whole_storm(tmp_path):
    assert storm(tmp_path, WATCHED | {"qos.watchdog": "1s"}, "at=10us,duration=400us").flows[1].end_us > 500


def test_with_the_defaults_nothing_leaks_through_a_storm_that_never_ends(tmp_path):
    result = storm(tmp_path, PFC, "at=10us")
    (trip,) = events(result, "watchdog")
    assert trip.time_us == pytest.approx(10 + 10_000 / 8, abs=5)
    assert events(result, "gave up")[0].time_us == pytest.approx(10 + 10_000, abs=10)


@pytest.mark.parametrize(("restore", "trips"), [("5us", 2), ("100us", 1)])
def test_a_storm_that_returns_within_the_restoration_time_needs_no_new_detection(tmp_path, restore, trips):
    keys = WATCHED | {
        "qos.watchdog_restore": restore,
        "transport.window": "128KiB",
        "switch.pause_above": "1MiB",
    }
    result = storm(tmp_path, keys, "at=10us,duration=100us", "at=140us,duration=100us")
    assert result.ok and result.counters.watchdog_trips == trips


def test_the_end_of_a_storm_cannot_be_lost(tmp_path):
    flows = write(tmp_path, "f.csv", f"src,dst,size\n0,1,{MIB}\n")
    faults = [
        "degrade=nic1->sw0,storm=true,at=10us,duration=20us",
        "blackhole=nic1->sw0,at=25us,duration=10us",
    ]
    assert fabriclab.run(PLAIN, flows=flows, set=PFC, faults=faults).time_us < 256 * FRAME_US + 60
