"""One end of a cable: serialisation, what the wire does to frames, retry and flow control. Private."""
