"""One end of a cable. Private.

port            serialisation, outages, and the digest of arrivals; `flits` for flits and bursts
impairments     loss, corruption, duplication, jitter and reordering; `fec` for bit errors
lossless_port   a port that has the mechanisms below
retry           link-level retry (LLR)
pfc, credits    the receiving end of priority flow control, and of credit-based flow control
flow_control    the sending end of both, with its watchdog
training        discovery and link training at bring-up
"""
