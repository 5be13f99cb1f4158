"""One end of a cable: serialisation, flight time and what the wire does to frames. Private."""
