import os
import subprocess
import sys

import pytest
from flwr.app import Error, Message

from dopafed_common.wire import flower
from dopafed_common.wire.frames import FrameError, frames, messages
from dopafed_common.wire.messages import OFFER, pack, unpack
from dopafed_server.transport.grid import StreamGrid


def test_messages_of_any_size_survive_framing():
    sent = [os.urandom(size) for size in (0, 1, 2**20 - 1, 2**20, 2**20 + 1, 5 * 2**20)]
    cut = [frame for message in sent for frame in frames(message)]
    assert max(map(len, cut)) <= 2**20 + 8
    assert list(messages(cut)) == sent


@pytest.mark.parametrize("cut", [[b"short"], [(2**40).to_bytes(8)], [(5).to_bytes(8) + b"abc"], [bytes(8) + b"a"]])
def test_broken_framing_is_noticed(cut):
    with pytest.raises(FrameError):
        list(messages(cut))


def test_the_flower_internals_that_we_use_still_behave():
    assert flower.start_run(77).run_id == 77
    request = Message(pack(payload=b"\0\xff"), 5, OFFER)
    flower.set_message_id(request, "one")
    received = flower.from_bytes(flower.to_bytes(request))
    assert (received.metadata.run_id, received.metadata.message_type) == (77, OFFER)
    assert unpack(received.content) == ("", b"\0\xff")
    reply = flower.from_bytes(flower.to_bytes(Message(Error(101, "no"), reply_to=received)))
    assert (reply.metadata.reply_to_message_id, reply.metadata.src_node_id, reply.error.code) == ("one", 5, 101)
    with pytest.raises(FrameError):
        flower.from_bytes(b"\xff" * 9)


def test_one_hospital_cannot_answer_for_another():
    grid = StreamGrid()
    asked, other = grid.attach("asked"), grid.attach("other")
    ids = grid.push_messages([Message(pack(), asked.node_id, OFFER)])
    reply = Message(pack(), reply_to=asked.outbox.get())
    grid.deliver(other, reply)
    assert grid.pull_messages(ids) == []
    grid.deliver(asked, reply)
    assert grid.pull_messages(ids) == [reply]


@pytest.mark.parametrize("module", ["dopafed_client.node.app", "dopafed_server.rounds.attendance"])
def test_flowers_telemetry_is_off_even_if_the_environment_turns_it_on(module):
    code = f"import {module}; from flwr.supercore import telemetry; print(telemetry.FLWR_TELEMETRY_ENABLED)"
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "0\n"
