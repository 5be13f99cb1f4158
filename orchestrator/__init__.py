"""From files to a finished run, and what is made of it. Each of these imports only from those below it.

cluster/      a cluster that stays up between jobs
experiments/  benchmarks, comparisons, drills and chaos campaigns
importing/    other tools' topologies and traffic
records/      run folders
diagnosis/    the rules that find a cause in what an operator could see
run/          one run, from its launch to its outcome
manager/      the fabric manager: detection, new routes and trees, and `shrink`
results/      the result, observations, captures and metrics
faults/       injecting faults, and the true state of links
control/      the clock, and the orchestrator's hold on devices and ranks
workers/      worker processes, here or on other machines
jobs/         a job from its options, and job files
traces/       other tools' workloads, as graphs to replay
topology/     from a topology file to each device's plan
files/        text, YAML and CSV, with the place of every value
"""
