"""The xPU and its NIC. Each of these imports only from those below it.

xpu/           the device, and the rank that it runs
workloads/     the built-in jobs
script/        a PyTorch script's process as a rank
program/       what a user's `main` sees, and the loop that runs it
collectives/   algorithms, written against the calls of a group
services/      memory, messages, and the other requests that programs make of an xPU
nic/           the device that turns bursts from the host link into frames
hostlink.py    the link between the two
"""
