"""Drains and gray faults as live faults of a standing cluster, and what `status` says of them."""

import pytest

from tests.orchestrator.cluster.driving import eventually

pytestmark = pytest.mark.slow


def troubled(cluster, parts="devices"):
    return {each["name"]: each["state"] for each in cluster.json("status")[parts] if each["state"] != "up"}


def test_a_drain_lasts_from_job_to_job_until_it_is_undrained(cluster):
    cluster.do("fault", "drain=[nic0-sw0,nic1-sw0]")
    cluster.do("fault", "undrain=nic0-sw0")
    assert troubled(cluster, "links") == {"nic1-sw0": "drained"}
    timeline = cluster.json("submit", "--size=4KiB")["timeline"]
    assert {"time_us": 0, "event": "empty", "what": "nic1-sw0"} in timeline
    assert "no path to xpu0 while nic1-sw0 is drained" in cluster.call("fault", "drain=sw1").error
    assert "sw1 is not drained" in cluster.call("fault", "undrain=sw1").error
    cluster.do("fault", "down=nic1-sw1")
    assert troubled(cluster, "links") == {"nic1-sw0": "draining", "nic1-sw1": "down"}
    cluster.do("fault", "undrain=nic1-sw0")
    assert "while other parts are down" in cluster.call("fault", "drain=sw0").error


def test_a_switch_is_drained_restarted_and_put_back_under_a_job_with_no_frame_lost(cluster):
    job = cluster.endless_job()
    cluster.do("fault", "drain=sw0")
    eventually(lambda: troubled(cluster) == {"sw0": "drained"})
    cluster.do("fault", "restart=sw0")
    cluster.do("fault", "undrain=sw0")
    eventually(lambda: cluster.logged("undrained sw0"))
    cluster.wait_for_steps()
    cluster.do("cancel")
    eventually(lambda: cluster.json("status")["jobs_ended"] == job)
    counters = cluster.json("status")["counters"]
    assert (troubled(cluster), counters["lost"], counters["retransmitted"]) == ({}, 0, 0)
    assert cluster.json("diagnose")["findings"] == []


def test_gray_faults_show_in_the_status_and_reach_the_next_job(cluster):
    for fault in ("degrade=sw0,latency=2us", "degrade=xpu1,speed=0.5", "kill=[manager,sw1]", "restart=sw1"):
        cluster.do("fault", fault)
    assert troubled(cluster) == {"sw0": "degraded", "xpu1": "degraded"}
    assert cluster.json("status")["manager"] == "dead"
    assert "the manager is dead" in cluster.call("fault", "drain=sw0").error
    assert [fault["fired_us"] for fault in cluster.json("submit", "--size=4KiB")["faults"]] == [0, 0, 0]
    cluster.do("fault", "restart=manager")
    assert cluster.json("status")["manager"] == "up"
    cluster.do("fault", "miscompute=xpu1")
    assert cluster.json("status")["faults"][-1] == {"miscompute": "xpu1"}
    assert cluster.call("submit", "--size=4KiB", "--algo=ring").status == 1


def test_a_kill_that_repeats_stays_in_force_but_leaves_its_device_alive_between_jobs(cluster):
    cluster.do("fault", "kill=sw0,duration=1us,every=1ms")
    assert (troubled(cluster), len(cluster.json("status")["faults"])) == ({}, 1)
    assert cluster.json("submit", "--size=4KiB")["faults"] == [{"kill": "sw0", "fired_us": 0}]
    assert "ended 1 of 1" in cluster.do("fault", "--clear")
