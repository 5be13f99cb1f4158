"""Small files of our own, with the quirks of the real ones."""

FILES = {
    # The switches come first, host 3 is dual-homed, and one pair is listed twice.
    "hpcc-topology": """6 2 7
0 1
2 0 100Gbps 0.001ms 0
0 3 100Gbps 1000ns 0
3 1 100Gbps 1us 0.000000
1 4 12.5GB/s 1us 0
5 1 100Gbps 0.000025ms 0.01
0 1 200Gbps 2us 0
1 0 400Gbps 1us 0
""",
    "simai-topology": """7 2 2 1 8 H20
4 5 6 \n0 4 900Gbps 0.000025ms 0
1 4 900Gbps 0.000025ms 0
2 5 900Gbps 0.000025ms 0
3 5 900Gbps 0.000025ms 0
0 6 200Gbps 0.001ms 0
1 6 200Gbps 0.001ms 0
2 6 200Gbps 0.001ms 0
3 6 200Gbps 0.001ms 0""",
    "astra-network": """# 3 x 3 x 2
topology: [ Ring, FullyConnected, Switch ]
npus_count: [ 3, 3, 2 ]
bandwidth: [ 200.0, 100, 12.5 ]  # GB/s
latency: [ 50.0, 936.25, 2000 ]
""",
    "htsim-topo": """# Two pods.
Nodes 12
TIERS 3
Podsize 6

Tier 0
Downlink_speed_Gbps 200
Radix_Down 3
Radix_Up 3
Downlink_Latency_ns 500
Switch_Latency_ns 20

Tier 1
Downlink_speed_Gbps 200
Radix_Down 2
Radix_Up 2
Oversubscribed 2
Downlink_Latency_ns 1000

Tier 2
Downlink_speed_Gbps\t100
Radix_Down 4
Downlink_Latency_ns 1000
Bundle 2""",
    "hpcc-flows": """3
2 3 3 100 5000 2
4 3 3 100 70000 2.000001500
5 2 3 100 1 2.25
""",
    "dcqcn-flows": """2
2 3 3 5000 2.0 9.5
4 3 3 1 2.000001500 10

First line: flow #
""",
    "htsim-cm": """Nodes 4
Connections 3
Triggers 0
0->3 start 0 size 20000
1->3 id 2 size 4086 prio 1 start 0
1->3 id 2 msg start 0 size 4086""",
    "flow-size-cdf": """1000 0
1000 25
3000 75
11000 100
""",
}
