"""The plain sections of a topology file, and the patterns by which they name links and devices."""
