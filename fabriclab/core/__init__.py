"""What everything else builds on: units, the event queue, random streams and errors."""

from pathlib import Path

# Not resolved: in a checkout, the sub-packages are links that lead out of it.
PACKAGE = Path(__file__).parents[1]
