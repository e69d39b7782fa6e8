"""The ClientApp under a stock Flower SuperNode, which starts a new process for every message."""

import logging
from collections.abc import Iterator, MutableMapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context

from dopafed_client.home.folder import NodeHome
from dopafed_client.home.key_files import looks_random
from dopafed_client.node.app import client_app
from dopafed_client.node.participant import Participant
from dopafed_client.node.troubles import from_server
from dopafed_client.node.worker import Worker, flush_subnormals
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import SignedKey
from dopafed_common.privacy.masks import Masker
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Refusal, Refused, Round

log = logging.getLogger(__name__)


class _ForOneMessage(Participant):
    """A participant that prepares anew for each message.

    It keeps the agreement keys in the run's state, which a SuperNode holds in memory.
    """

    def __init__(self, home: NodeHome, device: str, keys: MutableMapping[str, Any]) -> None:
        self._worker = Worker(home, home.machine(device), silent)
        super().__init__(home, self._worker)
        self._keys = keys

    def offer(self, document: bytes) -> SignedKey:
        if not Study.read(document).terms.superlink:
            log.warning("Refused a study that does not say that it runs on a SuperLink.")
            raise Refused(Refusal.MALFORMED)
        return super().offer(document)

    def answer(self, header: str, query: bytes) -> bytes:
        with from_server():
            request = Round.checked(header, "The round")
        if request.digest in self._keys:
            self._worker.only_stage = request.stage
            self._open(self._home.proposal(request.digest))
        return super().answer(header, query)

    def _open(self, study: Study) -> SignedKey:
        flush_subnormals()
        try:
            return super()._open(study)
        except Refused as refused:
            if refused.refusal is not Refusal.PREPARING:
                raise
        self._worker.wait_until_prepared(study.digest)
        return super()._open(study)

    def _secret(self, digest: str) -> bytes:
        if not looks_random(self._keys.setdefault(digest, Masker.new_secret())):
            # A new key is always safe, as after a restart: the server learns it with its next offer.
            log.warning("The agreement key in the run's state is damaged. Making a new one.")
            self._keys[digest] = Masker.new_secret()
        return self._keys[digest]


@contextmanager
def _participant(context: Context) -> Iterator[Participant]:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dopafed_client").setLevel(logging.INFO)
    if "dopafed-home" not in context.node_config:
        raise UserError("""Start the SuperNode with: --node-config "dopafed-home='DIR'" """)
    home = NodeHome(Path(str(context.node_config["dopafed-home"])).expanduser())
    keys = context.state.config_records.setdefault("dopafed-keys", ConfigRecord())
    device = str(context.node_config.get("dopafed-device", "cpu"))
    with home.alone(patience=60), closing(_ForOneMessage(home, device, keys)) as participant:
        yield participant


app = client_app(_participant)
