"""Small fabrics in which xPUs relay, for chaos campaigns."""

from tests.support import servers

SERVER_FABRICS = {
    "two servers": servers(),
    "unjoined rails": servers(6, 2, spines=0, planes=1),
    "uneven servers": servers(7, 3, outer="uec", inner="upn512", spines=2),
    "infiniband and nvlink": servers(6, 3, outer="infiniband", inner="nvlink", spines=0),
    "racks with meshes": {
        "profile": "rocev2",
        "shape": {"kind": "leaf-spine", "xpus": 7, "xpus_per_leaf": 4, "spines": 2},
        "scale_up": {"profile": "ualink", "xpus": [3, 2, 2], "shape": {"kind": "mesh", "dimensions": 1}},
    },
    "one network": {"shape": {"kind": "rail", "xpus": 6, "xpus_per_host": 2, "spines": 0}},
}
