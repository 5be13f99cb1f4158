"""Draws a job on a fabric, for `causes` to strike."""

import copy
import random
from dataclasses import dataclass, field

from fabriclab.orchestrator.topology.loading.load import load_topology

XPUS = 16
LEAVES = {"kind": "leaf-spine", "xpus": XPUS, "xpus_per_leaf": 4, "spines": 4, "parallel": 1}
TREE = {"kind": "fat-tree", "xpus": XPUS}
RAILS = {"kind": "rail", "xpus": XPUS, "xpus_per_host": 4, "spines": 2}


def _fabric(profile, shape, scale_up=None, planes=2):
    second = {"scale_up": {"profile": scale_up, "planes": planes}} if scale_up else {}
    return {"profile": profile, "shape": shape} | second


# The rules were written while looking at these fabrics, with seeds below `FIRST_UNSEEN_SEED`.
SEEN = {
    "upn512, two planes": _fabric("upn512", {"kind": "single-tier", "xpus": XPUS, "planes": 2}),
    "rocev2": _fabric("rocev2", LEAVES),
    "uec": _fabric("uec", LEAVES),
    "infiniband": _fabric("infiniband", LEAVES),
    "rocev2, fat tree": _fabric("rocev2", TREE),
    "sue, fat tree": _fabric("sue", TREE),
    "hpn": _fabric("hpn", RAILS | {"hosts_per_segment": 2}),
    "ub-mesh, torus": _fabric("ub-mesh", {"kind": "torus", "xpus": XPUS, "spares": 0}),
    "ualink, leaf-spine": _fabric("ualink", LEAVES),
    "ub-mesh": _fabric("ub-mesh", {"kind": "mesh", "xpus": XPUS, "spares": 0}),
    "uec, fat tree": _fabric("uec", TREE),
    "infiniband and nvlink": _fabric("infiniband", RAILS, "nvlink"),
    "rocev2 and ualink": _fabric("rocev2", RAILS, "ualink"),
}
# These give the manual's score. Once a rule is mended with one of them in view, replace them and the seeds.
UNSEEN = {
    "infiniband, small leaves": _fabric("infiniband", LEAVES | {"xpus_per_leaf": 2, "spines": 3}),
    "rocev2, double uplinks": _fabric("rocev2", LEAVES | {"xpus_per_leaf": 8, "spines": 2, "parallel": 2}),
    "upn512, fat tree": _fabric("upn512", TREE),
    "uec, three spines": _fabric("uec", LEAVES | {"spines": 3}),
    "ualink, four planes": _fabric("ualink", {"kind": "single-tier", "xpus": XPUS, "planes": 4}),
    "sue, rails": _fabric("sue", RAILS),
    "infiniband and ualink": _fabric("infiniband", RAILS | {"xpus_per_host": 2}, "ualink", planes=3),
    "uec and nvlink": _fabric("uec", RAILS | {"xpus_per_host": 8}, "nvlink"),
    "hpn and sue": _fabric("hpn", RAILS | {"hosts_per_segment": 2, "spines": 3}, "sue", planes=1),
}
FABRICS = SEEN | UNSEEN
FIRST_UNSEEN_SEED = 730_000
JOBS = [
    {"collective": "allreduce", "size": "128KiB", "iters": 2},
    {"collective": "allreduce", "algo": "ring", "size": "128KiB", "iters": 2},
    {"collective": "alltoall", "size": "128KiB", "iters": 2},
    {"collective": "allgather", "size": "128KiB", "iters": 2},
    {"workload": "training", "size": "64KiB"},
    {"workload": "moe", "iters": 2, "params": {"tokens": 8}},
    {"workload": "permutation", "size": "128KiB", "iters": 2},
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
    # The cables that carry more than a few frames without it.
    cables_in_use: list = field(default_factory=list)
    faults: list = field(default_factory=list)

    @classmethod
    def draw(cls, rng, fabric, is_busy):
        topology = copy.deepcopy(FABRICS[fabric]) | {"transport": {"give_up": "300us"}, "links": {}}
        xpus = rng.sample(range(XPUS), XPUS)
        job = rng.choice(JOBS) | {"xpus": sorted(xpus[:8])}
        # It ends by itself, or it would go on for all the time in which a broken job waits to give up.
        noise = rng.choice([{"workload": "permutation"}, {"collective": "alltoall"}]) | {
            "size": "32KiB",
            "iters": 3,
        }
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
        """Mostly one that is in use, since a fault elsewhere is drawn again unless it affects the job."""
        cables = self.cables()
        in_use = [each for each in cables if each in self.cables_in_use]
        return self.rng.choice(in_use if in_use and self.rng.random() < 0.8 else cables)

    def link(self):
        """A cable, and it or one direction of it."""
        cable = self.cable()
        return cable, self.rng.choice([cable, cable, cable.replace("-", "->")])

    def switch(self):
        return self.rng.choice(self.wiring.switch_names)

    def member(self):
        return self.rng.choice(self.job["xpus"])

    def nic(self):
        """One of a member's, on either network."""
        prefix = self.rng.choice(["nic", "upnic"]) if "scale_up" in self.topology else "nic"
        return f"{prefix}{self.member()}"

    def override(self, match, **keys):
        self.topology.setdefault("overrides", []).append({"match": match, "set": keys})

    def require_shape(self, *kinds):
        if self.topology["shape"]["kind"] not in kinds:
            raise Unfit

    def during(self, least, most):
        return f"{round(self.rng.uniform(least, most) * self.took_us * 1000)}ns"

    def strike(self, **fault):
        self.faults.append({"at": self.during(0, self.rng.choice([0, 0.6, 0.6]))} | fault)
