"""Every use of Flower's internals. The version is pinned for them, and test_wire.py holds the contract."""

from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from dopafed_common.wire.frames import FrameError

__all__ = ["Run", "from_bytes", "set_message_id", "start_run", "to_bytes"]

SERVER_NODE = 1


def start_run(run_id: int) -> Run:
    """Let this process make messages, as a SuperLink would for a ServerApp."""
    TaskIdentity.run_id = TaskIdentity.task_id = run_id
    TaskIdentity.node_id = SERVER_NODE
    return Run.create_empty(run_id)


def set_message_id(message: Message, message_id: str) -> None:
    """Give a message its id, as a SuperLink would."""
    message.metadata.__dict__["_message_id"] = message_id


def to_bytes(message: Message) -> bytes:
    """Serialise a message."""
    return message_to_proto(message).SerializeToString()


def from_bytes(content: bytes) -> Message:
    """Parse a message, or raise FrameError."""
    try:
        return message_from_proto(MessageProto.FromString(content))
    except Exception as error:  # Protobuf and Flower's records each raise their own kinds.
        raise FrameError("a message is not a Flower message") from error
