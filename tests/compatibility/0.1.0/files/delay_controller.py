"""A congestion controller of one's own, which steers by queueing delay alone:

fabriclab run htsim --collective alltoall --set transport.congestion=examples/delay_controller.py
"""

import fabriclab


class DelayController(fabriclab.CongestionController):
    """Half a frame more each round trip while queues are short, and a tenth less when they are not."""

    cut_at = 0.0

    def on_ack(self, ack):
        if ack.delay < self.path.round_trip / 2:
            self.window = min(self.window + ack.size * self.path.frame / 2 / self.window, 1.5 * self.path.bdp)
        elif ack.now - self.cut_at > ack.round_trip:
            self.window, self.cut_at = max(0.9 * self.window, self.path.frame), ack.now

    def on_loss(self, loss):
        self.window = max(self.window - loss.size, self.path.frame)
