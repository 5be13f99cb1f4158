"""From files to a finished run. Private.

files/      text, YAML and CSV with the place of every value; the bundled files
topology/   the topology file's keys, shapes, patterns, routes, and each device's plan
faults/     fault entries, and the link commands that they become
run/        the job, placement, worker processes, the clock, verdicts and the result
bench/      sweeps of sizes, and the figures that come of them
"""
