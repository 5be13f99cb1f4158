"""What every device shares: time, events, random streams, frames, arithmetic, settings, errors. Private."""

from pathlib import Path

# Not resolved: in a checkout, the sub-packages are links that lead out of it.
PACKAGE = Path(__file__).parents[1]
