"""The xPU and its NIC. Each of these imports only from those below it.

xpu/           the device, the rank that it runs, and the hostile schedule
job.py         the jobs of a run, each on its xPUs
workloads/     the built-in workloads, one to a file
script/        a PyTorch script's process as a rank
llm/           the model, the layout and the schedule of the `llm` workload
job_kinds/     what every kind of job provides, and the other kinds: collective, flows, trace, program
traces/        runs the graphs of a trace
program/       what a user's `main` sees, and the loop that runs it
collectives/   the collectives, and their algorithms, written against the calls of a group
checking/      seeded inputs, and the results that are right for them
services/      memory, messages, and the other requests that programs make of an xPU
nic/           the device that turns bursts from the host link into frames
races/         the happens-before checker, which services and programs report to
hostlink.py    what the link between the two carries; hostlink_ends.py times it
"""
