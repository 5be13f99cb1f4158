"""`--schedule hostile`: an adversary in each xPU, which delays what arrives there and stalls its rank.

It acts above the transport, on what the NIC has already acknowledged. So no connection, link or manager sees
a delay, and none gives up because of one. It acts below the services that keep the documented order, which
already cope with any order of arrival. So it needs to know no guarantee in order to keep them all.

delays.py      how long each thing is put off
deliveries.py  holds back what the NIC hands over
loop.py        stalls the rank, and gives its timeouts a second chance

`orchestrator/run/second_chances.py` has the adversaries stand aside before a verdict that time decides.
"""
