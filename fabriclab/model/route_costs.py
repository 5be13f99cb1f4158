"""What a cable adds to the cost of a route, by its health.

A bad cable is made expensive and is not removed, so a route with no alternative works as soon as the cable is
repaired. Each cost is more than any path of healthier cables adds up to.
"""

HEALTHY_COST = 1
# The cable is up, but the manager avoids it because it has been flapping.
DAMPED_COST = 2**12
# The cable is up, but an operator has drained it, and may pull it at any time.
DRAINED_COST = 2**18
DOWN_COST = 2**24
