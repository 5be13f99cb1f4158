"""Draws a fault of each cause, and gives its true places. It knows nothing of the rules."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.orchestrator.diagnosis.trials import TREE, XPUS, Unfit


def both(xpu):
    return {f"xpu{xpu}", f"nic{xpu}", f"upnic{xpu}"}


def link_down(trial):
    cable, link = trial.link()
    if trial.rng.random() < 0.2:
        trial.override(cable, training="fail")
    else:
        trial.strike(down=link)
    return {cable}


def flapping_link(trial):
    (cable, link), dark = trial.link(), trial.rng.randint(1, 6)
    trial.strike(flap=link, duration=f"{dark}us", every=f"{dark + trial.rng.randint(2, 10)}us")
    return {cable}


def lossy_link(trial):
    (cable, link), chance = trial.link(), 10 ** trial.rng.uniform(-2, -0.7)
    trial.strike(degrade=link, set={trial.rng.choice(["loss", "corrupt"]): chance})
    return {cable}


def slow_link(trial):
    (cable, link), rate = trial.link(), f"{trial.rng.choice([10, 25, 50, 100])}Gbps"
    way = trial.rng.choice(["fault", "fault", "training", "override"])
    if way == "fault":
        trial.strike(degrade=link, set={"rate": rate})
    else:
        trial.override(cable, **{"rate" if way == "override" else way: rate})
    return {cable}


def black_hole(trial):
    place, aim = trial.link() if trial.rng.random() < 0.6 else [trial.switch()] * 2
    trial.strike(blackhole=aim)
    return {place}


def _device(trial):
    if trial.rng.random() < 0.4:
        return (name := trial.switch()), {name}
    name = trial.rng.choice([f"xpu{trial.member()}", trial.nic()])
    # With one network, an xPU and its NIC live and die together.
    return name, {name} if "scale_up" in trial.topology else both(name[3:])


def dead_device(trial):
    name, places = _device(trial)
    trial.strike(**{trial.rng.choice(["kill", "kill", "restart"]): name})
    return places


def straggler(trial):
    name, places = _device(trial)
    # A NIC or a switch that stood still for much longer than this would be hung.
    trial.strike(pause=name, duration=f"{trial.rng.randint(5, 40)}us")
    return places


def incast(trial):
    root, senders = trial.rng.randrange(8), trial.rng.randint(4, 7)
    size = f"{trial.rng.choice([256, 512, 1024])}KiB"
    xpus = trial.job["xpus"]
    trial.job = {
        "workload": "incast",
        "size": size,
        "root": root,
        "params": {"senders": senders},
        "xpus": xpus,
    }
    return both(xpus[root])


def pfc_storm(trial):
    cable = trial.cable()
    ends = trial.rng.sample(cable.partition(":")[0].split("-"), 2)
    trial.strike(degrade="->".join(ends), set={"storm": True}, duration=trial.during(0.5, 3))
    return {ends[0]}


def qos_misclassified(trial):
    """The urgent job's NICs are left out of its class, or one of the bulk job's is let in."""
    bulk, urgent = trial.topology["qos"]["classes"]
    if trial.rng.random() < 0.5:
        del urgent["match"]
        bulk["match"] = "nic*"
        return {f"nic{xpu}" for xpu in trial.job["xpus"]}
    urgent["match"].append(f"nic{(xpu := trial.rng.choice(trial.others))}")
    return both(xpu)


def hash_polarisation(trial):
    trial.topology["switch"] = {"hash_seed": trial.rng.randrange(1000)}
    return {name for name in trial.wiring.names if name.startswith("spine")}


def firmware_mismatch(trial):
    name = trial.switch() if trial.rng.random() < 0.5 else f"nic{trial.member()}"
    old = {"match": name, "firmware": "2.4"}
    trial.topology["devices"] = [{"match": "*", "firmware": "3.1"}, old]
    rule = trial.rng.choice([{"action": "degrade", "rate": "100Gbps"}, {"action": "quarantine"}])
    if name.startswith("nic") and rule["action"] == "quarantine":
        old |= {"mtu": 512, "selective": False}
    else:
        trial.topology["compatibility"] = [{"firmware": "<3"} | rule]
    return {name}


def miswired(trial):
    cables = trial.rng.sample(trial.cables(), 2)
    trial.faults.append({"miswire": cables})
    return set(cables)


def mtu_mismatch(trial):
    cable, link = trial.link()
    # The smallest frames of any of these fabrics have 256 bytes.
    trial.strike(degrade=link, set={"mtu": 128})
    return {cable}


def lossy_switch(trial):
    name = trial.switch()
    links = trial.rng.choice([name, f"{name}-*"])
    trial.strike(degrade=links, set={trial.rng.choice(["loss", "corrupt"]): trial.rng.uniform(0.02, 0.1)})
    return {name}


def slow_switch(trial):
    name = trial.switch()
    latency, rate = trial.rng.choice([2, 5, 10]), trial.rng.choice([25, 50, 100])
    trial.strike(degrade=name, set=trial.rng.choice([{"latency": f"{latency}us"}, {"rate": f"{rate}Gbps"}]))
    return {name}


def switch_short_of_buffer(trial):
    name = trial.switch()
    trial.strike(degrade=name, set={"buffer": f"{trial.rng.choice([16, 24, 32])}KiB"})
    return {name}


def slow_xpu(trial):
    name = f"xpu{trial.member()}"
    trial.strike(degrade=name, set={"speed": round(trial.rng.uniform(0.3, 0.9), 2)})
    return {name}


def dead_manager(trial):
    lasting = {"duration": trial.during(0.1, 0.3)} if trial.rng.random() < 0.5 else {}
    trial.strike(kill="manager", **lasting)
    return {"manager"}


def hung_device(trial):
    name = trial.switch() if trial.rng.random() < 0.3 else trial.nic()
    trial.strike(pause=name, duration=f"{trial.rng.randint(1, 20)}ms")
    return {name}


def starved_class(trial):
    trial.topology["qos"]["classes"][1]["priority"] = trial.rng.randint(1, 7)
    # The class starves at whichever port the two flows first share.
    return set(trial.cables())


def small_window(trial):
    trial.topology["transport"]["window"] = f"{trial.rng.choice([8, 16, 32])}KiB"
    return {f"nic{xpu}" for xpu in range(XPUS)}


def short_headroom(trial):
    headroom = f"{trial.rng.choice([4, 8, 16])}KiB"
    if trial.rng.random() < 0.5:
        trial.topology["links"]["headroom"] = headroom
        return set(trial.cables())
    trial.override(cable := trial.cable(), headroom=headroom)
    return {cable}


def rank_order(trial):
    trial.rng.shuffle(trial.job["xpus"])
    return {cable for cable in trial.cables() if "spine" in cable}


def missing_rank(trial):
    rank = trial.rng.randrange(len(trial.job["xpus"]))
    way = trial.rng.choice(["returns", "receives", "differs"])
    trial.job["params"] = {"absent": rank, "step": trial.rng.randrange(3), "way": way}
    return {f"xpu{trial.job['xpus'][rank]}"}


def dying_optic(trial):
    cables = trial.cables()
    cable = trial.rng.choice([each for each in cables if each in trial.cables_in_use] or cables)
    # These rates are within what RS(544) corrects. The fault starts early, so that traffic meets it.
    keys = {"fec": "rs544", "ber": trial.rng.uniform(1e-4, 2.5e-4)}
    trial.faults.append({"at": trial.during(0, 0.2), "degrade": cable, "set": keys})
    return {cable}


def _with_pfc(trial):
    trial.topology["links"]["flow_control"] = "pfc"


def _one_to_one(trial):
    """The incast is held against as many puts, each to a rank of its own."""
    trial.job = {"workload": "permutation", "size": "256KiB", "xpus": trial.job["xpus"]}


def _with_classes(trial):
    """Requests beside bulk traffic, on cables between switches that are slow enough to queue."""
    trial.require_shape("leaf-spine", "fat-tree", "rail")
    served = trial.job["xpus"][::3]
    trial.job = {"workload": "inference", "algo": "direct", "iters": 3, "xpus": served}
    trial.job["params"] = {"interval": "10us"}
    trial.background = {"collective": "alltoall", "size": "1MiB", "iters": 2}
    trial.topology["shape"]["uplinks"] = {"rate": "100Gbps"}
    trial.topology["transport"]["give_up"] = "3ms"
    urgent = {"name": "urgent", "priority": 5, "match": [f"nic{xpu}" for xpu in served]}
    trial.topology["qos"] = {"classes": [{"name": "bulk"}, urgent]}


def _with_two_hashes(trial):
    """It takes three tiers."""
    trial.require_shape("leaf-spine", "fat-tree")
    trial.topology["shape"] = dict(TREE)
    trial.topology["transport"]["paths"] = "ecmp"
    trial.job = {"collective": "alltoall", "size": "512KiB", "xpus": trial.job["xpus"]}


def _with_computing(trial):
    trial.job = {"workload": "training", "size": "64KiB", "xpus": trial.job["xpus"]}
    trial.job["params"] = {"compute": f"{trial.rng.choice([12, 40, 100])}us"}


def _with_queues_that_may_drop(trial):
    trial.topology["links"]["flow_control"] = "none"
    trial.job = {"collective": "alltoall", "size": "256KiB", "iters": 2, "xpus": trial.job["xpus"]}


def _with_long_transfers(trial):
    trial.job = {"workload": "permutation", "size": "1MiB", "xpus": trial.job["xpus"][::2]}


def _with_long_cables(trial):
    """A gather, whose root has a queue by design, fills the buffers until they pause."""
    trial.require_shape("single-tier", "leaf-spine", "fat-tree")
    trial.topology["shape"] = {"kind": "single-tier", "xpus": XPUS}
    trial.topology["links"] |= {"flow_control": "pfc", "length": f"{trial.rng.choice([100, 200, 300])}m"}
    trial.topology["switch"] = {"pause_above": "32KiB", "trim": False}
    trial.job = {"collective": "gather", "algo": "direct", "size": "1MiB", "xpus": trial.job["xpus"]}


def _with_two_equal_classes(trial):
    """Two ranks send to the first at length, through one port."""
    trial.require_shape("leaf-spine", "fat-tree")
    root, *senders = trial.job["xpus"][::3]
    trial.job = {"flows": str(Path(__file__).with_name("two_flows.csv")), "xpus": [root, *senders]}
    trial.topology["transport"]["give_up"] = "3ms"
    trial.topology["qos"] = {"classes": [{"name": "bulk"}, {"name": "urgent", "match": f"nic{senders[0]}"}]}


def _with_a_ring_and_few_uplinks(trial):
    trial.require_shape("leaf-spine")
    trial.topology["shape"]["spines"] = 1
    trial.job = {"collective": "allreduce", "algo": "ring", "size": "512KiB", "xpus": trial.job["xpus"]}


def _with_switch_reductions(trial):
    if trial.topology["profile"] not in ("upn512", "infiniband") or "scale_up" in trial.topology:
        raise Unfit
    trial.require_shape("single-tier", "leaf-spine")
    trial.job = {"program": str(Path(__file__).with_name("absent_rank.py")), "xpus": trial.job["xpus"]}


class Draw(NamedTuple):
    """How to draw one kind of fault."""

    cause: str
    strike: Callable
    # What the fabric and the job must have for it.
    prepare: Callable | None = None
    # False for a fault that is to be found before it does any harm.
    must_harm: bool = True


DRAWS = [
    Draw("link-down", link_down),
    Draw("flapping-link", flapping_link),
    Draw("lossy-link", lossy_link),
    Draw("slow-link", slow_link),
    Draw("black-hole", black_hole),
    Draw("dead-device", dead_device),
    Draw("straggler", straggler),
    Draw("incast", incast, _one_to_one),
    Draw("pfc-storm", pfc_storm, _with_pfc),
    Draw("qos-misclassified", qos_misclassified, _with_classes),
    Draw("hash-polarisation", hash_polarisation, _with_two_hashes),
    Draw("firmware-mismatch", firmware_mismatch),
    Draw("miswired", miswired),
    Draw("mtu-mismatch", mtu_mismatch),
    Draw("degraded-switch", lossy_switch),
    Draw("hung-device", hung_device),
    Draw("starved-class", starved_class, _with_two_equal_classes),
    Draw("small-window", small_window, _with_long_transfers),
    Draw("short-headroom", short_headroom, _with_long_cables),
    Draw("rank-order", rank_order, _with_a_ring_and_few_uplinks),
    Draw("missing-rank", missing_rank, _with_switch_reductions),
    Draw("dying-optic", dying_optic, must_harm=False),
    Draw("degraded-switch", slow_switch),
    Draw("degraded-switch", switch_short_of_buffer, _with_queues_that_may_drop),
    Draw("slow-xpu", slow_xpu, _with_computing),
    Draw("dead-manager", dead_manager, must_harm=False),
]
