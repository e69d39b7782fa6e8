"""Deadlines from each hospital's pace, and the clock of a request that waits behind another."""

import math
import time

from flwr.app import Message

from dopafed_common.wire import flower
from dopafed_common.wire.messages import OFFER, pack
from dopafed_server.rounds.delays import Backoff, Limits, Pace
from dopafed_server.rounds.requests import Requests
from dopafed_server.transport.grid import StreamGrid

USUAL = {"a": 1.0, "b": 1.0, "c": 2.0, "large": 40.0}


def test_a_deadline_follows_a_hospitals_own_pace_and_the_others_time_in_this_round():
    pace = Pace(Limits(round_timeout=1800, patience=5))
    pace.note(USUAL, {})
    assert pace.allowed("b", {"a": 1.0}, is_newcomer=False) == 10
    assert pace.allowed("large", {"a": 1.0}, is_newcomer=False) == 400
    assert pace.allowed("b", {"a": 0.01}, is_newcomer=False) == 5.01
    assert pace.allowed("b", {"a": 0.01}, is_newcomer=True) == 30.01
    assert pace.allowed("b", {"a": 30.0}, is_newcomer=False) == 300
    assert pace.allowed("large", {"a": 30.0}, is_newcomer=False) == pace.allowed("a", {}, is_newcomer=False) == 1800


def test_a_slow_hospital_never_rests_and_one_that_stalls_cannot_double_the_time():
    pace, elapsed, took_part = Pace(Limits()), 0.0, 0
    for number in range(300):
        times = {"a": 1.0, "b": 1.0, "large": 1.9}
        if not pace.is_resting("stalling"):
            times["stalling"] = 15.0 if took_part % 3 == 2 else 1.0
            took_part += 1
        pace.note(times, {})
        elapsed += max(times.values())
        assert not pace.is_resting("large"), number
    assert took_part > 30
    assert elapsed < 2 * 1.9 * 300


def test_a_hospital_may_cost_three_rounds_in_a_hundred():
    for planned, share in ((10, 2), (67, 2), (100, 3), (1000, 30)):
        backoff, lost = Backoff(planned), 0
        while not backoff.has_cost_its_share("a"):
            backoff.failed("a")
            lost += 1
        assert lost == share


def test_a_request_is_not_late_while_an_earlier_one_has_time_left():
    grid = StreamGrid()
    link, requests = grid.attach("a"), Requests(grid, grid.connected)
    first, second = (requests.send(Message(pack(), link.node_id, OFFER), allowed) for allowed in (math.inf, 0.01))
    time.sleep(0.03)
    requests.collect()
    assert not second.is_overdue
    assert requests.silences()[link.node_id].seconds >= 0.03
    grid.deliver(link, Message(pack(), reply_to=flower.from_bytes(flower.to_bytes(link.outbox.get()))))
    requests.wait(lambda: second.is_overdue)
    assert first.reply.has_content()
    assert requests.silences()[link.node_id].is_overdue
