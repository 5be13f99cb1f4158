from hypothesis import given
from hypothesis import strategies as st

from fabriclab.core.events import ARRIVAL, FAULT, MANAGEMENT, TIMER, EventQueue, Timer, first_order


@given(st.permutations(range(6)))
def test_ties_break_on_kind_then_sender_then_count_however_they_were_pushed(shuffle):
    orders = [
        (FAULT, 9, 1),
        (MANAGEMENT, 0, 1),
        (ARRIVAL, 2, 1),
        (ARRIVAL, 2, 2),
        (ARRIVAL, 3, 1),
        (TIMER, 0, 1),
    ]
    queue, handled = EventQueue(), []
    for place in shuffle:
        kind, sender, count = orders[place]
        queue.push(5, first_order(kind, sender) + count, handled.append, place)
    queue.run_before(6)
    assert handled == list(range(6))


@given(st.lists(st.tuples(st.integers(1, 5), st.none() | st.integers(0, 12))))
def test_a_timer_fires_only_at_its_latest_deadline_and_is_work_only_while_set(moves):
    queue, fired, expected = EventQueue(), [], []
    timer, deadline, now = Timer(queue, 1, lambda: fired.append(queue.now)), None, 0
    for wait, delay in [*moves, (100, None)]:
        now += wait
        queue.run_before(now)
        if deadline is not None and deadline < now:
            expected.append(deadline)
        deadline = None if delay is None else now + delay
        timer.clear() if deadline is None else timer.set(deadline)
        assert queue.has_work == (deadline is not None)
    assert fired == expected
