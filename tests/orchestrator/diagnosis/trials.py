"""Draws a job on a fabric, and one fault with its true cause and place. It knows nothing of the rules."""

import copy
import random
from dataclasses import dataclass, field

from fabriclab.orchestrator.topology.loading.load import load_topology

XPUS = 16
LEAVES = {"kind": "leaf-spine", "xpus": XPUS, "xpus_per_leaf": 4, "spines": 4, "parallel": 1}
TREE = {"kind": "fat-tree", "xpus": XPUS}
# The rules were written while looking at these fabrics, with seeds below 2,000.
SEEN = {
    "upn512, two planes": ("upn512", {"kind": "single-tier", "xpus": XPUS, "planes": 2}),
    "rocev2": ("rocev2", LEAVES),
    "uec": ("uec", LEAVES),
    "infiniband": ("infiniband", LEAVES),
    "rocev2, fat tree": ("rocev2", TREE),
    "sue, fat tree": ("sue", TREE),
    "hpn": ("hpn", {"kind": "rail", "xpus": XPUS, "xpus_per_host": 4, "hosts_per_segment": 2, "spines": 2}),
    "ub-mesh, torus": ("ub-mesh", {"kind": "torus", "xpus": XPUS, "spares": 0}),
}
UNSEEN = {
    "ualink, leaf-spine": ("ualink", LEAVES),
    "ub-mesh": ("ub-mesh", {"kind": "mesh", "xpus": XPUS, "spares": 0}),
    "uec, fat tree": ("uec", TREE),
}
FABRICS = SEEN | UNSEEN
JOBS = [
    {"collective": "allreduce", "size": "128KiB", "iters": 3},
    {"collective": "allreduce", "algo": "ring", "size": "128KiB", "iters": 2},
    {"collective": "alltoall", "size": "128KiB", "iters": 3},
    {"collective": "allgather", "size": "128KiB", "iters": 3},
    {"workload": "training", "size": "64KiB"},
    {"workload": "moe", "iters": 2, "params": {"tokens": 8}},
    {"workload": "permutation", "size": "128KiB", "iters": 3},
]


class Unfit(Exception):
    """This fabric cannot have this fault."""


@dataclass
class Trial:
    """`job` is the one whose time counts. A cause changes it, or `topology`, and returns the right places."""

    rng: random.Random
    topology: dict
    job: dict
    # The xPUs that the job leaves, and the job that runs on them meanwhile.
    others: list
    background: dict | None
    # How long the job takes without the fault.
    took_us: float = 0
    faults: list = field(default_factory=list)

    @classmethod
    def draw(cls, rng, fabric, is_busy):
        profile, shape = FABRICS[fabric]
        topology = {"profile": profile, "shape": dict(shape), "transport": {"give_up": "300us"}, "links": {}}
        xpus = rng.sample(range(XPUS), XPUS)
        job = rng.choice(JOBS) | {"xpus": sorted(xpus[:8])}
        noise = rng.choice([{"workload": "permutation"}, {"collective": "alltoall"}]) | {"size": "32KiB"}
        return cls(rng, topology, job, sorted(xpus[8:]), noise if is_busy else None)

    def copy(self):
        return copy.deepcopy(self, {id(self.rng): self.rng})

    def arguments(self):
        jobs = [{"name": "job"} | self.job]
        if self.background:
            jobs.append({"name": "noise", "xpus": self.others, "background": True} | self.background)
        return {"topology": self.topology, "job": {"version": 1, "jobs": jobs}, "faults": self.faults}

    @property
    def wiring(self):
        return load_topology(self.topology).wiring

    def cables(self):
        wiring = self.wiring
        return [wiring.cable_name(each) for each in range(wiring.cables) if not wiring.is_inner(each)]

    def cable(self):
        return self.rng.choice(self.cables())

    def link(self):
        """A cable, and it or one direction of it."""
        cable = self.cable()
        return cable, self.rng.choice([cable, cable, cable.replace("-", "->")])

    def switch(self):
        return self.rng.choice(self.wiring.names[XPUS:])

    def member(self):
        return self.rng.choice(self.job["xpus"])

    def during(self, least, most):
        return f"{round(self.rng.uniform(least, most) * self.took_us * 1000)}ns"

    def strike(self, **fault):
        self.faults.append({"at": self.during(0, self.rng.choice([0, 0.6, 0.6]))} | fault)


def both(xpu):
    return {f"xpu{xpu}", f"nic{xpu}"}


def link_down(trial):
    cable, link = trial.link()
    if trial.rng.random() < 0.2:
        trial.topology["overrides"] = [{"match": cable, "set": {"training": "fail"}}]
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
        trial.topology["overrides"] = [{"match": cable, "set": {"rate" if way == "override" else way: rate}}]
    return {cable}


def black_hole(trial):
    place, aim = trial.link() if trial.rng.random() < 0.6 else [trial.switch()] * 2
    trial.strike(blackhole=aim)
    return {place}


def _device(trial):
    if trial.rng.random() < 0.4:
        return (name := trial.switch()), {name}
    xpu = trial.member()
    return f"{trial.rng.choice(['xpu', 'nic'])}{xpu}", both(xpu)


def dead_device(trial):
    name, places = _device(trial)
    trial.strike(**{trial.rng.choice(["kill", "kill", "restart"]): name})
    return places


def straggler(trial):
    name, places = _device(trial)
    trial.strike(pause=name, duration=trial.during(0.2, 2))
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


def _with_pfc(trial):
    trial.topology["links"]["flow_control"] = "pfc"


def _one_to_one(trial):
    """The incast is held against as many puts, each to a rank of its own."""
    trial.job = {"workload": "permutation", "size": "256KiB", "xpus": trial.job["xpus"]}


def _with_classes(trial):
    """Requests beside bulk traffic, on cables between switches that are slow enough to queue."""
    if trial.topology["shape"]["kind"] in ("single-tier", "torus", "mesh"):
        raise Unfit
    served = trial.job["xpus"][::3]
    trial.job = {"workload": "inference", "algo": "direct", "iters": 3, "xpus": served}
    trial.job["params"] = {"interval": "10us"}
    trial.background = {"collective": "alltoall", "size": "1MiB"}
    trial.topology["shape"]["uplinks"] = {"rate": "100Gbps"}
    trial.topology["transport"]["give_up"] = "3ms"
    urgent = {"name": "urgent", "priority": 5, "match": [f"nic{xpu}" for xpu in served]}
    trial.topology["qos"] = {"classes": [{"name": "bulk"}, urgent]}


def _with_two_hashes(trial):
    """It takes three tiers."""
    if trial.topology["shape"]["kind"] not in ("leaf-spine", "fat-tree"):
        raise Unfit
    trial.topology["shape"] = dict(TREE)
    trial.topology["transport"]["paths"] = "ecmp"
    trial.job = {"collective": "alltoall", "size": "512KiB", "xpus": trial.job["xpus"]}


# By cause: what the fabric and job must have for it, and the fault itself.
CAUSES = {
    "link-down": (None, link_down),
    "flapping-link": (None, flapping_link),
    "lossy-link": (None, lossy_link),
    "slow-link": (None, slow_link),
    "black-hole": (None, black_hole),
    "dead-device": (None, dead_device),
    "straggler": (None, straggler),
    "incast": (_one_to_one, incast),
    "pfc-storm": (_with_pfc, pfc_storm),
    "qos-misclassified": (_with_classes, qos_misclassified),
    "hash-polarisation": (_with_two_hashes, hash_polarisation),
    "firmware-mismatch": (None, firmware_mismatch),
    "miswired": (None, miswired),
    "mtu-mismatch": (None, mtu_mismatch),
}
