"""From files to a finished run, and what is made of it. Private.

files/      text, YAML and CSV with the place of every value; the bundled files
importing/  other tools' topologies and traffic
topology/   the topology file's keys, shapes, patterns, routes, and each device's plan
survey/     what follows from a topology without running it
faults/     fault entries, and the link commands that they become
manager/    bring-up, detection, new routes and trees, and `shrink`
jobs/       job files, and what their jobs reserve
run/        one run: the job, placement, the clock, verdicts and the result
workers/    worker processes, here or on other hosts
cluster/    a cluster that stays up between jobs
records/    run folders
observing/  what an operator could see: observations, captures and metrics
diagnosis/  the rules that find a cause in an observation
drill/      faults with expectations
chaos/      campaigns of random drills
bench/      sweeps of sizes, logs of nccl-tests, and calibration
compare/    one job on several fabrics
"""
