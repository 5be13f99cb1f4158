"""`leaf-spine`: a two-tier Clos. Each NIC is cabled to one leaf, and each leaf to every spine."""

from __future__ import annotations

import itertools
import math

from fabriclab.model.wiring import CableRole, Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.shapes.clos import Clos, wiring_in_tiers
from fabriclab.orchestrator.topology.shapes.sizes import require_within_limits


class LeafSpine(Clos):
    key = "leaf-spine"
    order = 2
    needs = ("xpus_per_leaf", "spines")
    takes = ("parallel", "uplinks")

    def build_wiring(self, document: Document) -> Wiring:
        entry = self.entry
        if not entry.spines:
            raise document.error(("shape", "spines"), "a leaf-spine shape needs 1 or more")
        leaf_count = math.ceil(entry.xpus / entry.xpus_per_leaf)
        uplinks = leaf_count * entry.spines * entry.parallel
        require_within_limits(document, switches=leaf_count + entry.spines, cables=entry.xpus + uplinks)
        wiring, (leaves, spines) = wiring_in_tiers(entry.xpus, {"leaf": leaf_count, "spine": entry.spines})
        for nic in wiring.nics:
            wiring.add_cable(nic, leaves[nic // entry.xpus_per_leaf])
        for leaf, spine in itertools.product(leaves, spines):
            for _ in range(entry.parallel):
                wiring.add_cable(leaf, spine, CableRole.UPLINKS)
        return wiring
