# The constants of `library: nccl`.
#
# `costs` are what the library takes, and are the keys under `nccl` in a topology. Each is for a GPU generation, or
# for the network. "Fitted" is by `python benchmarks/nccl.py fit`, which names the sweeps that it uses.
costs:
  network:   # fitted, to two H100 servers on InfiniBand
    ll_proxy: 5.07us
    ll128_proxy: 14.6us
    simple_proxy: 21.2us
  a100:      # fitted, to one server
    launch: 9.57us
    ll128_start: 8.21us
    simple_start: 11.6us
    nvls_start: 0   # it has no NVLS
    ll_hop: 0.223us
    ll128_hop: 1.11us
    simple_hop: 7.72us
    ll_rate: 4.22GB/s
    channel_rate: 16.8GB/s
  h100:      # fitted, to one server and to two
    launch: 4.9us
    ll128_start: 5.07us
    simple_start: 2.24us
    nvls_start: 17.9us
    ll_hop: 0.239us
    ll128_hop: 1.1us
    simple_hop: 6.19us
    ll_rate: 5.97GB/s
    channel_rate: 37.4GB/s
  b200:      # assumed: the H100's, with twice its rates, as NCCL's own ceiling for LL has
    ll_rate: 11.94GB/s
    channel_rate: 74.8GB/s

# The rest decide only what is chosen. They are NCCL 2.30's own, from graph/tuning.cc and graph/search.cc.
# Times are in microseconds and rates in GB/s. The CPU is taken to be Intel's.
beliefs:
  ring:
    once: {ll: 6.6, ll128: 14, simple: 8.4}
    nvlink_hop: {ll: 0.6, ll128: 1.9, simple: 3.4}
    network_hop: {ll: 2.7, ll128: 4, simple: 14}
  tree:
    once: {ll: 6.8, ll128: 14, simple: 8.4}
    nvlink_hop: {ll: 0.6, ll128: 1.25, simple: 4}
    network_hop: {ll: 5, ll128: 8.5, simple: 14}
  # Across nodes no step of a ring is quicker than posting to the NIC.
  posting: {ll: 1, ll128: 1, simple: 3}
  # A ring's allreduce in Simple has this many times its latency across nodes.
  simple_plateau: 1.4
  nvls_once: 25
  nvls_tree_hop: 20.9
  # A NIC that is faster than this is shared by several paths.
  fastest_path: 60
  # The share of a tree's rate that is left at each size, from 512 bytes to 256 MiB.
  tree_dip:
    ll: [1, .9, .8, .7, .7, .7, .7, .6, .5, .4, .4, .5, .6, .7, .8, .9, 1, 1, 1, 1]
    ll128: [1, 1, .9, .8, .8, .8, .7, .6, .6, .6, .6, .6, .6, .8, .9, .9, .9, .9, 1, 1]
    simple: [.9, .9, .9, .9, .8, .7, .6, .6, .5, .5, .5, .5, .6, .7, .8, .7, .7, .8, .9, .9]

# A list is for one node, for two, and for more.
ceilings:
  a100:
    node_paths: 12
    ll: [87.7, 39, 20.4]
    ring_ll128: 20
    tree: [24, 23.6, 17.8]
    tree_ll128: [20, 20, 20]
  h100:
    node_paths: 12
    ll: [141, 39, 20.4]
    ring_ll128: 36.7
    tree: [38.7, 41.4, 36]
    tree_ll128: [36.7, 36.7, 29]
    nvls_efficiency: 0.85
    nvls_path: 60
    nvls_tree: [0, 57.7, 45.5]
  b200:
    node_paths: 16   # assumed: as commonly quoted, 32 channels
    ll: [282, 39, 20.4]
    ring_ll128: 40
    tree: [70, 42.8, 24]
    tree_ll128: [55.6, 31.67, 20]
    nvls_efficiency: 0.74
    nvls_path: 90
    nvls_tree: [0, 96, 80]
    does_nvls_tree_dip: true
