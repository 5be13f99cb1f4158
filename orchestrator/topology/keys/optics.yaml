# What a cable's `optics` stands for. Power and cost are for both ends of an 800G link, and scale with its rate.
# `latency` is per link and direction, beyond the fibre and the FEC. `ber` is before FEC. Cost is FRO's = 1.
copper:
  per_metre: 4.6ns            # twinax, from Scale-Up Ethernet's latency budget
  latency: 0
  reach: 4m                   # UALink's limit for its cables
  ber: 1e-7                   # assumed
  watts: 0.2                  # assumed: a passive cable
  cost: 0.15                  # assumed
  failures_per_year: 0.001    # assumed
fro:
  per_metre: 4.96ns           # single-mode fibre, from the same budget
  latency: 110ns              # 110 ns more than LPO, by accounts of the UPN512 white paper, taken per link
  reach: 2km                  # assumed
  ber: 1e-6                   # assumed
  watts: 30                   # 15 W an end: Meta at ECOC 2025
  cost: 1
  failures_per_year: 0.008    # up to 0.4% of modules: Huawei
lpo:
  per_metre: 4.96ns
  latency: 0                  # assumed: it has no DSP
  reach: 500m                 # assumed
  ber: 1e-5                   # assumed: it has no DSP
  watts: 15                   # half of FRO's: the UPN512 white paper
  cost: 0.7                   # the same
  failures_per_year: 0.0027   # three times the time to failure: Broadcom's estimate
npo:
  per_metre: 4.96ns
  latency: 0                  # as LPO: the UPN512 white paper
  reach: 500m                 # assumed
  ber: 1e-6                   # assumed: a better signal than LPO's
  watts: 15                   # the UPN512 white paper
  cost: 0.63                  # the same
  failures_per_year: 0.0027   # assumed: as LPO
cpo:
  per_metre: 4.96ns
  latency: 0                  # assumed: as NPO
  reach: 2km                  # assumed
  ber: 1e-6                   # assumed
  watts: 10.8                 # 5.4 W an end: Meta at ECOC 2025
  cost: 0.63                  # assumed: as NPO
  failures_per_year: 0.0027   # assumed: as LPO
