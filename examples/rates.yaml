# Only the network fails: cables and switches at their default rates, and each cable flaps once a year.
version: 1
others: never
cable: {mtbf: optics}
switch: {mtbf: 160y}
flap: {mtbf: 1y, repair: {median: 5s, mean: 15s}}
