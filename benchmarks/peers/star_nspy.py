"""The star in ns.py, with TCP. Prints the frame-hops, and the CPU seconds of the simulation alone."""

import time

import simpy
from ns.flow.cc import TCPReno
from ns.flow.flow import Flow
from ns.packet.tcp_generator import TCPPacketGenerator
from ns.packet.tcp_sink import TCPSink
from ns.port.port import Port
from ns.port.wire import Wire
from ns.switch.switch import SimplePacketSwitch

HOSTS = 8
PAYLOAD = 4096
FRAMES = 8192
RATE = 100e9
# What ns.py adds to a flow's number in its acknowledgements.
ACKS = 10_000


class Host:
    def __init__(self, env, number, switch):
        port = Port(env, RATE)
        flow = Flow(number, "", "", size=PAYLOAD * FRAMES, finish_time=1)
        port.out = cable(env, switch)
        self.sender = TCPPacketGenerator(env, flow, TCPReno(PAYLOAD, 10 * PAYLOAD))
        self.sink = TCPSink(env, rec_arrivals=False, rec_waits=False)
        self.sender.mss = PAYLOAD
        self.sender.out = port
        self.sink.out = port
        switch.ports[number].out = cable(env, self)

    def put(self, packet):
        (self.sender if packet.flow_id >= ACKS else self.sink).put(packet)


def cable(env, far_end):
    wire = Wire(env, lambda: 1e-6)
    wire.out = far_end
    return wire


env = simpy.Environment()
switch = SimplePacketSwitch(env, HOSTS, RATE, buffer_size=FRAMES)
switch.demux.fib = {flow: (flow + 1) % HOSTS for flow in range(HOSTS)} | {ACKS + i: i for i in range(HOSTS)}
hosts = [Host(env, number, switch) for number in range(HOSTS)]
start = time.process_time()
env.run(until=0.1)
print(2 * sum(host.sink.next_seq_expected for host in hosts) // PAYLOAD, time.process_time() - start)
