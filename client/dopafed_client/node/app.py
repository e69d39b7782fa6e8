"""The Flower ClientApp. Whatever goes wrong, the server learns only a fixed code."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from dopafed_client.node.participant import Participant
from dopafed_client.node.troubles import Troubles
from dopafed_common.errors import DopafedError
from dopafed_common.wire import messages
from dopafed_common.wire.messages import Refusal, Refused, pack, unpack


def _round(participant: Participant, header: str, query: bytes) -> RecordDict:
    reply = participant.answer(header, query)
    return pack(participant.share(header), reply)


_HANDLERS: dict[str, Callable[[Participant, str, bytes], RecordDict]] = {
    messages.NAME: lambda participant, _, __: pack(participant.introduce()),
    messages.OFFER: lambda participant, _, study: pack(participant.offer(study)),
    messages.POOL: lambda participant, header, images: pack(participant.take_pool(header, images)),
    messages.ROUND: _round,
    messages.FINISH: lambda participant, header, model: pack(payload=participant.finish(header, model)),
    messages.CANCEL: lambda participant, header, _: pack(payload=participant.cancel(header)),
}


def client_app(
    participant_for: Callable[[Context], AbstractContextManager[Participant]], troubles: Troubles | None = None
) -> ClientApp:
    """Return a ClientApp that hands each message to the participant that `participant_for` gives for it."""
    troubles = troubles or Troubles()

    def handle(message: Message, context: Context) -> Message:
        kind = message.metadata.message_type
        try:
            with participant_for(context) as participant, participant.window():
                reply = _HANDLERS[kind](participant, *unpack(message.content))
            troubles.end(kind)
            return Message(reply, reply_to=message)
        except Refused as refused:
            refusal = refused.refusal
        except Exception as error:
            is_expected = isinstance(error, DopafedError | OSError)
            troubles.report(kind, f"A request failed: {error}", traceback=not is_expected)
            refusal = Refusal.LOCAL_FAULT
        return Message(Error(int(refusal), refusal.words), reply_to=message)

    app = ClientApp()
    for message_type in _HANDLERS:
        category, action = message_type.split(".")
        getattr(app, category)(action)(handle)
    return app
