"""One job on several fabrics or settings: the cases, their runs, and the figures of each."""
