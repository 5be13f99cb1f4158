"""What the tests of shared fabrics have in common."""

from tests.support import run

# Four xPUs a leaf, and one cable of 100 Gb/s from each leaf to the spine.
TWO_RACKS = {
    "shape.kind": "leaf-spine",
    "shape.xpus_per_leaf": 4,
    "shape.spines": 1,
    "shape.uplinks.rate": "100Gbps",
}
NOISE = {"workload": "permutation", "size": "16KiB", "xpus": 2, "background": True}


def share(*, isolation=True, options=(), **jobs):
    entries = [{"name": name, **keys} for name, keys in jobs.items()]
    return run(job={"version": 1, "isolation": isolation, "jobs": entries}, **dict(options))
