"""Reads the topologies and traffic of other tools. docs/import.md has each format's rules.

`convert` is the way in, and `formats` tells the formats apart. Each reader takes an `ImportFile`
(`files.words`), and gives a `Graph` (`graph`) or a list of flows.
"""
