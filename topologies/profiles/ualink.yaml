# UALink 1.0: flits, credits and link retry over copper.
# "Consortium" stands for the UALink Consortium's white papers and webinars, some as quoted by others.
version: 1
shape: {kind: single-tier, xpus: 8}
host:
  latency: 100ns         # assumed: with it, a load meets the consortium's goal of under 1 us
  proxy: false           # assumed: an xPU writes to the memory of the others itself
links:
  rate: 800Gbps          # consortium: a station of four lanes
  optics: copper         # consortium
  length: 3m             # consortium: under 4 m
  fec: rs544             # consortium
  ber: 0                 # assumed: FEC leaves none of its errors. Naming links.optics draws them again
  flit: 640              # consortium
  flit_overhead: 12      # assumed: the consortium gives only the 4-byte CRC, and its efficiency implies the rest
  retry: true            # consortium
  flow_control: credits  # consortium
switch:
  latency: 200ns         # consortium: the target at 50 Tb/s
  buffer: 256KiB         # assumed
  reduce_slots: 0        # assumed: 1.0 describes no collectives
transport:
  mtu: 256               # consortium: the largest request
  header: 13             # consortium: five writes share 64 bytes of requests, responses and credits
