"""One job on several fabrics or settings, beside their power and cost."""
