# Two UPN domains of 16 xPUs, joined by HPN's rails. The pairing is assumed.
# For domains of full size, set scale_up.xpus=512 and shape.xpus=1024.
version: 1
profile: hpn
shape:
  kind: rail
  xpus: 32
  radix: 128   # assumed: 51.2 Tb/s, as ports of 400 Gb/s
scale_up:
  profile: upn512
  xpus: 16     # assumed: small enough to run in seconds
