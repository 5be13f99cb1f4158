version: 1
shape: {kind: single-tier, xpus: 2}
host: {latency: 200ns}
links: {rate: 400Gbps, delay: 100ns}
switch: {latency: 250ns, buffer: 1MiB, reduce_slots: 256}
manager: {damping: 1ms}
transport: {mtu: 4096, header: 64, congestion: delay_controller.py, congestion_source: "\"\"\"A congestion controller of one's own, which steers by queueing delay alone:\n\nfabriclab run htsim --collective alltoall --set transport.congestion=examples/delay_controller.py\n\"\"\"\n\nimport fabriclab\n\n\nclass DelayController(fabriclab.CongestionController):\n    \"\"\"Half a frame more each round trip while queues are short, and a tenth less when they are not.\"\"\"\n\n    cut_at = 0.0\n\n    def on_ack(self, ack):\n        if ack.delay < self.path.round_trip / 2:\n            self.window = min(self.window + ack.size * self.path.frame / 2 / self.window, 1.5 * self.path.bdp)\n        elif ack.now - self.cut_at > ack.round_trip:\n            self.window, self.cut_at = max(0.9 * self.window, self.path.frame), ack.now\n\n    def on_loss(self, loss):\n        self.window = max(self.window - loss.size, self.path.frame)\n"}
profile: plain
