"""Reads the topologies and traffic of other tools. docs/import.md has each format's rules."""
