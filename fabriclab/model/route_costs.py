"""What a cable that is not sound costs a route.

A bad cable is dear rather than absent, so that a route with no alternative works as soon as it is mended.
"""

DAMPED_COST = 2**12
DOWN_COST = 2**24
