"""Sweeps over sizes, logs of nccl-tests, and calibration on those."""
