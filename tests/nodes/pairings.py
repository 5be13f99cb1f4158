"""Stands in for the `fabric` fixture, so that a test written for one network runs on two."""

from dataclasses import dataclass, replace

import fabriclab
from tests.support import fingerprint, servers

# Each is a topology, and its xPUs in the order in which ranks get them. So the first two ranks share a server
# in one, need the spines in the next, and need a relay in the last.
PAIRINGS = {
    "infiniband+nvlink": (servers(8, 2, outer="infiniband", inner="nvlink"), [0, 1, 2, 5, 3, 4, 6, 7]),
    "rocev2+ualink": (
        servers(8, 3, outer="rocev2", inner="ualink", spines=2),
        [0, 4, 1, 2, 3, 5, 6, 7],
    ),
    "uec+upn512": (servers(8, 2, outer="uec", inner="upn512", spines=0), [0, 3, 1, 2, 4, 5, 6, 7]),
}
# Link-level retry would hide all this from the transport.
_LOSSY = {"loss": 0.06, "corrupt": 0.01, "duplicate": 0.03, "reorder": 0.1, "retry": False}
LOSS_ON_BOTH = {f"{at}links.{key}": value for at in ("", "scale_up.") for key, value in _LOSSY.items()}


@dataclass
class PairedFabric:
    pairing: str
    seed: int = 0
    # The numbers of workers with which each run is made again, and must come out the same.
    placements: tuple = ()

    def offers(self, algo):
        """No tree spans rails that are not joined, so 'switch' is refused there."""
        topology, _ = PAIRINGS[self.pairing]
        return algo != "switch" or topology["shape"]["spines"] > 0

    def run(self, _, program, *, ranks=None, set=()):
        """The pairing's shape and losses replace the test's, whose switch keys go to both networks."""
        topology, xpus = PAIRINGS[self.pairing]
        given = dict(set)
        job = {"name": "test", "program": program, "xpus": xpus[: ranks or given.get("shape.xpus")]}
        # Not every profile has engines of its own.
        of_switches = {"switch.reduce_slots": 64}
        of_switches |= {key: value for key, value in given.items() if key.startswith("switch.")}
        settings = (
            LOSS_ON_BOTH | of_switches | {f"scale_up.{key}": value for key, value in of_switches.items()}
        )

        def run_with(workers):
            return fabriclab.run(topology, job={"jobs": [job]}, set=settings, seed=self.seed, workers=workers)

        result = run_with(0)
        for workers in self.placements:
            assert fingerprint(run_with(workers)) == fingerprint(result)
        return result

    def run_on(self, program, xpus=8, *, set=(), seed=0):
        """Stands in for `tests.support.run`."""
        return replace(self, seed=seed).run(None, program, ranks=xpus, set=set)
