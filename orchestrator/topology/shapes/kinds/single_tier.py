"""`single-tier`: every NIC is cabled to every switch, and each switch is a plane of its own."""

from __future__ import annotations

import itertools

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.shapes.shape import FabricShape
from fabriclab.orchestrator.topology.shapes.sizes import require_within_limits


class SingleTier(FabricShape):
    key = "single-tier"
    order = 1
    takes = ("planes", "parallel")

    def build_wiring(self, document: Document) -> Wiring:
        entry = self.entry
        cables = entry.xpus * entry.planes * entry.parallel
        require_within_limits(document, switches=entry.planes, cables=cables)
        wiring = Wiring(entry.xpus, (f"sw{plane}" for plane in range(entry.planes)))
        for nic, switch in itertools.product(wiring.nics, wiring.switches):
            for _ in range(entry.parallel):
                wiring.add_cable(nic, switch)
        return wiring
