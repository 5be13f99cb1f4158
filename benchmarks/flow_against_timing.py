"""How far `--fidelity flow` is from `timing`, over all profiles, shapes, collectives and faults.

Each seed draws one job and runs it on four fabrics, so the cases also show whether both rank fabrics alike.
No case is left out, whatever comes of it.
"""

import argparse
import hashlib
import itertools
import json
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import fabriclab
from fabriclab.api.running import run_quietly
from fabriclab.core.errors import ConfigError
from fabriclab.core.units import US, wire_time
from fabriclab.model.channels import channels_of
from fabriclab.nodes.collectives.choice import algorithms_of
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.orchestrator.experiments.chaos.draws import Dice
from fabriclab.orchestrator.topology.loading.load import load_topology

MIB = 2**20
FABRICS_PER_JOB = 4
# The model was developed on seeds below 7,000. These are the ones that the manual reports.
REPORTED_SEEDS = range(7000, 7025)
PROFILES = sorted(
    each.stem for each in (Path(fabriclab.__file__).parent / "topologies/profiles").glob("*.yaml")
)
SHAPES = [
    "single-tier",
    "planes",
    "leaf-spine",
    "oversubscribed",
    "fat-tree",
    "torus",
    "mesh",
    "rail",
    "servers",
]
FAULTS = [
    "down",
    "flap",
    "slow",
    "far",
    "lossy",
    "blackhole",
    "kill",
    "restart",
    "pause",
    "host",
    "partition",
    "fail",
]
# By whether a queue builds: the error that 90% of the cases are to stay within.
TARGETS = {False: 0.05, True: 0.15}
TOLD_APART = 1.2
CONGESTION = ("congestion_drops", "marked", "trimmed", "pauses")
QUEUE_BYTES = 4096


class Case(NamedTuple):
    seed: int
    profile: str
    shape: str
    fault: str
    topology: dict
    options: dict


class Measured(NamedTuple):
    case: Case
    timing_us: float
    flow_us: float
    has_queue: bool
    # Whether both ended well, or both with the same kind of error.
    ends_alike: bool

    @property
    def error(self):
        return self.flow_us / self.timing_us - 1

    def __str__(self):
        case = self.case
        job = " ".join(str(case.options.get(key, "auto")) for key in ("collective", "algo", "size"))
        fabric = f"{case.profile} {case.shape} {case.topology['shape']['xpus']}"
        times = (
            f"{self.timing_us:.1f} us, flow {self.error:+.1%}{'' if self.ends_alike else ', ends otherwise'}"
        )
        return f"{case.seed} {fabric}, {job}, {case.fault}{', queue' if self.has_queue else ''}: {times}"


def builds_a_queue(counters):
    """If a switch had to act on one, or if frames on average found more than 4 KiB ahead of them at a hop."""
    has_acted = any(counters[name] for name in CONGESTION)
    return has_acted or counters["queue_bytes_met"] > QUEUE_BYTES * counters["frame_hops"]


def draw_topology(dice, profile, shape, xpus):
    group = min(4, xpus // 2)
    ports = 2 if profile == "hpn" else 1
    keys = {
        "single-tier": {"kind": "single-tier", "planes": 1},
        "planes": {"kind": "single-tier", "planes": 2},
        "leaf-spine": {"kind": "leaf-spine", "xpus_per_leaf": group, "spines": group},
        "oversubscribed": {"kind": "leaf-spine", "xpus_per_leaf": group, "spines": group // 2},
        "fat-tree": {"kind": "fat-tree", "radix": 4},
        "torus": {"kind": "torus", "spares": 0},
        "mesh": {"kind": "mesh", "spares": 0},
        "rail": {"kind": "rail", "xpus_per_host": group, "spines": 2, "tors": ports, "planes": ports},
        "servers": {"kind": "rail", "xpus_per_host": group, "spines": 2, "tors": ports, "planes": ports},
    }[shape]
    topology = {"profile": profile, "shape": {**keys, "xpus": xpus}}
    if shape == "fat-tree":
        # The smallest has eight xPUs, and a smaller job then takes the first of them.
        topology["shape"]["xpus"] = max(8, xpus)
    if shape == "servers":
        topology["scale_up"] = {"profile": dice.pick(["nvlink", "upn512", "sue"])}
    return topology


def draw_fault(dice, kind, topology, size):
    """It strikes early in the job. What cuts a link or a switch lasts for good only if there is another."""
    loaded = load_topology(topology)
    wiring = loaded.wiring
    cable = dice.below(wiring.cables)
    link = wiring.cable_name(cable, exactly=True)
    rate = loaded.links[channels_of(cable)[0]].rate
    nic_rate = sum(loaded.links[channel].rate for channel in wiring.channels_from(0))
    at = f"{wire_time(size, nic_rate) * (1 + dice.below(5)) // 10}ps"
    duration = f"{dice.pick([10, 30, 100])}us"
    switch = wiring.names[dice.pick(wiring.switches)]
    is_spare = all(len(wiring.neighbours[end]) > 1 for end in wiring.ends(cable))
    lasts = {} if is_spare and dice.chance(0.5) else {"duration": duration}
    xpu = dice.below(wiring.xpus)
    faults = {
        "down": {"down": link} if not lasts else {"flap": link, **lasts},
        "flap": {"flap": link, "duration": "5us", "every": "40us", "times": 3},
        "slow": {"degrade": link, "set": {"rate": f"{rate // dice.pick([2, 4])}bps"}},
        "far": {"degrade": link, "set": {"delay": f"{dice.pick([2, 5]) * US}ps"}},
        "lossy": {"degrade": link, "set": {"loss": dice.pick([0.001, 0.01])}},
        "blackhole": {"blackhole": link, **lasts},
        "kill": {"kill": switch, "duration": duration},
        "restart": {"restart": switch},
        "pause": {"pause": dice.pick([switch, f"xpu{xpu}", f"nic{xpu}"]), "duration": duration},
        "host": {"degrade": f"xpu{xpu}-nic{xpu}", "set": {"rate": f"{nic_rate // 2}bps"}},
        "partition": {"partition": [f"xpu{xpu}"], "duration": duration},
        "fail": {"fail": link, "mtbf": "50us", "mttr": "10us", "duration": "100us"},
    }
    return {**faults[kind], "at": at}


def draw_cases(seed):
    dice = Dice(seed, run=0)
    collective = dice.pick([each for each in COLLECTIVES.values() if each.moves_data])
    algo = dice.pick([None, *algorithms_of(collective)])
    xpus = dice.pick([8, 8, 16])
    size = dice.pick([1, 2, 4] if xpus == 8 else [1, 2]) * MIB
    profiles = [dice.pick(PROFILES) for _ in range(FABRICS_PER_JOB)]
    # Frames of 256 bytes, and tokens that go to several experts, are slow to emulate and get smaller jobs.
    reasons = [reason for reason in ("ualink" in profiles, collective.is_uneven) if reason]
    if reasons:
        size = MIB
        xpus = 8 // len(reasons)
    cases = []
    for profile in profiles:
        shape = dice.pick(SHAPES)
        fault = dice.pick(FAULTS) if dice.chance(0.5) else "healthy"
        topology = draw_topology(dice, profile, shape, xpus)
        options = {"collective": collective.name, "size": f"{size // MIB}MiB", "seed": seed}
        if xpus < topology["shape"]["xpus"]:
            options["ranks"] = xpus
        if fault != "healthy":
            options["faults"] = [draw_fault(dice, fault, topology, size)]
        if algo and can_run(topology, algo, options):
            options["algo"] = algo
        cases.append(Case(seed, profile, shape, fault, topology, options))
    return cases


def can_run(topology, algo, options):
    """A fabric without engines has no `switch`, and then chooses for itself."""
    try:
        run_quietly(
            topology, None, collective=options["collective"], algo=algo, size="64KiB", fidelity="flow"
        )
    except ConfigError:
        return False
    return True


def run(case, fidelity):
    result = run_quietly(case.topology, None, fidelity=fidelity, workers=0, check=False, **case.options)
    errors = sorted({rank.error.type for rank in result.ranks if rank.error} - {"Aborted"})
    return {"time_us": result.time_us, "errors": errors, "counters": dict(result.counters)}


def with_frames(case, cache):
    if cache is None:
        return run(case, "timing")
    name = hashlib.blake2b(json.dumps([case.topology, case.options]).encode(), digest_size=8).hexdigest()
    file = cache / f"{name}.json"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(run(case, "timing")))
    return json.loads(file.read_text())


def measure(case, cache=None):
    frames = with_frames(case, cache)
    flows = run(case, "flow")
    return Measured(
        case,
        timing_us=frames["time_us"],
        flow_us=flows["time_us"],
        has_queue=builds_a_queue(frames["counters"]),
        ends_alike=frames["errors"] == flows["errors"],
    )


def share_within_target(measured):
    return statistics.fmean(abs(each.error) <= TARGETS[each.has_queue] for each in measured)


def rankings(measured):
    """For each pair of fabrics that `timing` tells apart on one job, whether `flow` ranks them alike."""
    return [
        (one.timing_us < other.timing_us) == (one.flow_us < other.flow_us)
        for one, other in itertools.combinations(measured, 2)
        if one.case.seed == other.case.seed
        and max(one.timing_us, other.timing_us) > TOLD_APART * min(one.timing_us, other.timing_us)
    ]


def print_distribution(measured):
    print("| Cases | Count | Target | Within it | Median | 90th percentile | Least | Greatest |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for has_queue, title in ((False, "No queue"), (True, "A queue")):
        kind = [each for each in measured if each.has_queue == has_queue]
        healthy = [each for each in kind if each.case.fault == "healthy"]
        faulty = [each for each in kind if each.case.fault != "healthy"]
        for name, cases in (
            (title, kind),
            (f"{title}, healthy", healthy),
            (f"{title}, with a fault", faulty),
        ):
            if cases:
                errors = [each.error for each in cases]
                sizes = sorted(map(abs, errors))
                print(
                    f"| {name} | {len(cases)} | {TARGETS[has_queue]:.0%} | {share_within_target(cases):.0%} "
                    f"| {statistics.median(sizes):.1%} | {sizes[math.ceil(0.9 * len(sizes)) - 1]:.1%} "
                    f"| {min(errors):+.1%} | {max(errors):+.1%} |"
                )
    ranked = rankings(measured)
    print(f"\n{sum(ranked)} of {len(ranked)} pairs of fabrics that differ by over 20% are ranked alike.")
    print(f"{sum(each.ends_alike for each in measured)} of {len(measured)} end alike, well or in an error.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, metavar=("FIRST", "LAST"), help="four cases for each")
    parser.add_argument(
        "--cache", type=Path, help="a folder for the results of frames; empty it when they change"
    )
    parser.add_argument("--all", action="store_true", help="list every case, and not only those off target")
    arguments = parser.parse_args()
    seeds = range(arguments.seeds[0], arguments.seeds[1] + 1) if arguments.seeds else REPORTED_SEEDS
    measured = []
    for seed in seeds:
        for case in draw_cases(seed):
            measured.append(measure(case, arguments.cache))
            if arguments.all or share_within_target(measured[-1:]) < 1 or not measured[-1].ends_alike:
                print(measured[-1], flush=True)
    print()
    print_distribution(measured)


if __name__ == "__main__":
    main()
