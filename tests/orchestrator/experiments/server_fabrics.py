"""Small fabrics in which xPUs relay, for chaos campaigns."""

from tests.support import servers


def with_longer_frames(topology):
    """The scale-up profiles' own short frames make a run several times as slow."""
    return topology | {"scale_up": topology["scale_up"] | {"transport": {"mtu": 2048}}}


SERVER_FABRICS = {
    "two servers": servers(),
    "unjoined rails": servers(6, 2, spines=0, planes=1),
    "uneven servers": with_longer_frames(servers(7, 3, outer="uec", inner="upn512", spines=2)),
    "infiniband and nvlink": with_longer_frames(servers(6, 3, outer="infiniband", inner="nvlink", spines=0)),
    "racks with meshes": {
        "profile": "rocev2",
        "shape": {"kind": "leaf-spine", "xpus": 7, "xpus_per_leaf": 4, "spines": 2},
        "scale_up": {
            "profile": "ualink",
            "transport": {"mtu": 1024},
            "xpus": [3, 2, 2],
            "shape": {"kind": "mesh", "dimensions": 1},
        },
    },
    "one network": {"shape": {"kind": "rail", "xpus": 6, "xpus_per_host": 2, "spines": 0}},
}
