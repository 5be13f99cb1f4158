# What a port takes without its optics. The figures are for 800G and scale with the rate; only ports with a
# cable count. Cost is in 800G FRO links, as in optics.yaml.
switch:
  watts: 14.3   # 913 W typical without transceivers for 64 ports: UfiSpace S9321-64E, as listed by IP Infusion
  cost: 0.3     # assumed
xpu:            # on a NIC, or on the router of a torus or mesh
  watts: 7.8    # assumed: as on a bare switch chip. TechInsights puts Tomahawk 5 at 500 W for 64 ports
  cost: 0.1     # assumed
