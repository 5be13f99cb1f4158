"""The xPU and its NIC. Private, but for the classes that `fabriclab` itself exports.

program/       what a user's `main` sees, and the loop that runs it
collectives/   algorithms, written against the calls of a group
jobs/          the built-in programs, and how any program is loaded
script/        a PyTorch script's process as a rank
xpu/           the device: memory, messages, and the requests that programs make of them
nic/           the device that turns bursts from the host link into frames
hostlink.py    the link between the two
"""
