"""A PACS that speaks classic DICOM: C-FIND, C-GET or C-MOVE, and C-STORE, through pynetdicom.

Queries share one association, and each series has its own. For C-MOVE this process listens while a series is fetched,
and the PACS must know its AE title and its address.
"""

import logging
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import SplitResult, unquote

from pydicom import Dataset, uid
from pynetdicom import (
    AE,
    ALL_TRANSFER_SYNTAXES,
    Association,
    StoragePresentationContexts,
    _config,
    build_context,
    build_role,
    evt,
)
from pynetdicom.pdu_primitives import UserIdentityNegotiation
from pynetdicom.presentation import PresentationContext

from dopafed_client.pacs.archive import TIMEOUT, Access, Level, Login, RequestFailed, Unreachable, require_few
from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import split_address

# Its messages would have the queries, and the password.
_config.LOG_HANDLER_LEVEL = "none"
_config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
logging.getLogger("pynetdicom").propagate = False

# These are the query/retrieve models with the study as their root.
_FIND, _MOVE, _GET = (f"1.2.840.10008.5.1.4.1.2.2.{number}" for number in (1, 2, 3))
_SUCCESS, _PENDING, _SOME_FAILED, _UNKNOWN_DESTINATION, _CANNOT_PROCESS = 0, (0xFF00, 0xFF01), 0xB000, 0xA801, 0xC000
_STORED_WITH_A_WARNING = 0xB000, 0xB006, 0xB007
_LOW_PRIORITY, _MAX_CONTEXTS, _PASSWORD, _JSON_WEB_TOKEN = 2, 127, 2, 5
_AE_TITLE = re.compile(r"(?! *$)[ -\[\]-~]{1,16}")
_UNCOMPRESSED = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
_COMPRESSED = [
    *(uid.JPEGLosslessSV1, uid.JPEG2000Lossless, uid.JPEGLSLossless, uid.JPEGBaseline8Bit, uid.JPEG2000),
    *(uid.RLELossless, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLSNearLossless, uid.HTJ2KLossless),
]


class Dimse:
    """An `Archive` with an AE title."""

    def __init__(self, address: SplitResult, access: Access, login: Login, tls: ssl.SSLContext | None) -> None:
        self._title = unquote(address.path.strip("/"))
        if not (address.port and _AE_TITLE.fullmatch(self._title)):
            raise UserError(
                f"The address needs the PACS's port and AE title, as in {address.scheme}://pacs:104/ARCHIVE."
            )
        if not _AE_TITLE.fullmatch(access.aet):
            raise UserError("--aet should have 1 to 16 letters, digits or marks, and no backslash.")
        self._host, self._port = str(address.hostname), address.port
        self._access, self._login, self._tls = access, login, tls
        self._listen = _listening_address(access, has_tls=tls is not None)
        self._entity = AE(access.aet)
        self._entity.dimse_timeout = self._entity.network_timeout = TIMEOUT
        self._entity.connection_timeout = 20
        self._for_queries: Association | None = None

    def find(self, level: Level, keys: Mapping[str, str], fields: Sequence[str]) -> list[Dataset]:
        time.sleep(self._access.pause)
        if not (self._for_queries and self._for_queries.is_established):
            self._for_queries = self._associate([build_context(_FIND)], "C-FIND")
        query, found = _identifier(level, dict.fromkeys(fields, "") | dict(keys)), []
        try:
            for status, match in self._for_queries.send_c_find(query, _FIND, priority=_LOW_PRIORITY):
                if _code(status) in _PENDING and match is not None:
                    found.append(match)
                    require_few(level, len(found))
                elif _code(status) != _SUCCESS:
                    raise RequestFailed(f"the PACS has ended a query with the status {_code(status):#06x}")
        except BaseException:  # The rest of the reply must not be taken for that of the next query.
            self._for_queries.abort()
            raise
        return found

    def retrieve(self, study: str, series: str, sop_classes: set[str], keep: Callable[[Dataset], None]) -> None:
        errors: list[Exception] = []

        def take(event: Any) -> int:
            try:
                event.dataset.file_meta = event.file_meta
                keep(event.dataset)
            except Exception as error:  # pynetdicom would only log it, on its own thread.
                errors.append(error)
                return _CANNOT_PROCESS
            return _SUCCESS

        time.sleep(self._access.pause)
        classes = sorted(sop_classes) or [str(context.abstract_syntax) for context in StoragePresentationContexts]
        query = _identifier("SERIES", {"StudyInstanceUID": study, "SeriesInstanceUID": series})
        code = self._move(query, classes, take) if self._listen else self._get(query, classes, take)
        if errors:
            raise errors[0]
        if code == _UNKNOWN_DESTINATION:
            raise UserError(
                f"The PACS does not know where {self._access.aet} is. Have it entered there, or give --aet."
            )
        if code not in (_SUCCESS, _SOME_FAILED):  # The caller counts what has come.
            advice = f"; check that it can reach {self._access.aet} at {self._access.move_listen}" * bool(self._listen)
            raise RequestFailed(f"the PACS has ended the transfer with the status {code:#06x}{advice}")

    def store(self, instance: Dataset) -> None:
        time.sleep(self._access.pause)
        contexts = [build_context(instance.SOPClassUID, syntax) for syntax in _UNCOMPRESSED]
        with self._associated(contexts, instance.SOPClassUID.name) as association:
            code = _code(association.send_c_store(instance))
        if code not in (_SUCCESS, *_STORED_WITH_A_WARNING):
            raise RequestFailed(f"the PACS has refused to store it, with the status {code:#06x}")

    def close(self) -> None:
        if self._for_queries:
            self._for_queries.release()

    def _get(self, query: Dataset, classes: Sequence[str], take: Callable[[Any], int]) -> int:
        # A context settles on one transfer syntax. With one for each, the PACS can send every file as it has it.
        choices = [_UNCOMPRESSED, *_COMPRESSED]
        contexts = [build_context(kind, syntaxes) for syntaxes in choices for kind in classes]  # type: ignore[arg-type]
        roles = [build_role(kind, scp_role=True) for kind in classes]
        service = "C-GET. For C-MOVE, give --move-listen"
        with self._associated([build_context(_GET), *contexts[:_MAX_CONTEXTS]], service, roles) as association:
            association.bind(evt.EVT_C_STORE, take)
            return [_code(status) for status, _ in association.send_c_get(query, _GET, priority=_LOW_PRIORITY)][-1]

    def _move(self, query: Dataset, classes: Sequence[str], take: Callable[[Any], int]) -> int:
        assert self._listen is not None
        contexts = [build_context(kind, [*_UNCOMPRESSED, *ALL_TRANSFER_SYNTAXES]) for kind in classes]
        with ExitStack() as stack:
            try:
                server = self._entity.start_server(
                    self._listen,
                    block=False,
                    ssl_context=self._tls and _listening_tls(self._access),
                    evt_handlers=[(evt.EVT_C_STORE, take)],
                    contexts=contexts,
                )
            except OSError as error:
                raise UserError(f"Cannot listen on {self._access.move_listen} ({error.strerror}).") from None
            assert server is not None
            stack.callback(server.shutdown)
            association = stack.enter_context(self._associated([build_context(_MOVE)], "C-MOVE"))
            replies = association.send_c_move(query, self._access.aet, _MOVE, priority=_LOW_PRIORITY)
            return [_code(status) for status, _ in replies][-1]

    @contextmanager
    def _associated(
        self, contexts: list[PresentationContext], service: str, roles: Sequence[Any] = ()
    ) -> Iterator[Association]:
        association = self._associate(contexts, service, roles)
        try:
            yield association
        except BaseException:
            association.abort()
            raise
        association.release()

    def _associate(self, contexts: list[PresentationContext], service: str, roles: Sequence[Any] = ()) -> Association:
        """Open an association that can serve the first context's SOP class. `service` names that for a message."""
        association = self._entity.associate(
            self._host,
            self._port,
            contexts,
            self._title,
            ext_neg=[*roles, *self._identity()],
            tls_args=(self._tls, self._host) if self._tls else None,
        )
        if association.is_rejected:
            raise UserError(
                f"The PACS refuses {self._access.aet}. Check its AE title in the address, any login, and that it knows "
                "this machine by that title. --aet gives another."
            )
        if not (association.is_established or association.rejected_contexts):
            about_tls = " Check --ca-file, --certificate and the name in its certificate too." * bool(self._tls)
            raise Unreachable(f"The PACS does not answer. Check its address and port, and any firewall.{about_tls}")
        if contexts[0].abstract_syntax not in [context.abstract_syntax for context in association.accepted_contexts]:
            association.release()
            raise UserError(f"The PACS does not offer {self._access.aet} {service}.")
        return association

    def _identity(self) -> list[UserIdentityNegotiation]:
        login, identity = self._login, UserIdentityNegotiation()
        if login.user and login.password:
            identity.user_identity_type = _PASSWORD
            identity.primary_field, identity.secondary_field = login.user.encode(), login.password.encode()
        elif login.token:
            identity.user_identity_type, identity.primary_field = _JSON_WEB_TOKEN, login.token().encode()
        else:
            return []
        return [identity]


def _identifier(level: Level, values: Mapping[str, str]) -> Dataset:
    identifier: Any = Dataset()
    identifier.update({"QueryRetrieveLevel": level, **values})
    if not "".join(values.values()).isascii():
        identifier.SpecificCharacterSet = "ISO_IR 192"
    return identifier


def _code(status: Dataset) -> int:
    if "Status" not in status:
        raise Unreachable(
            "The PACS has broken off the connection. Check that it lets this AE title query and retrieve."
        )
    return int(status.Status)


def _listening_address(access: Access, has_tls: bool) -> tuple[str, int] | None:
    if access.move_listen is None:
        return None
    if has_tls and not access.certificate:
        raise UserError("With TLS, --move-listen needs --certificate, which this machine shows to the PACS.")
    try:
        return split_address(access.move_listen)
    except ValueError as error:
        raise UserError(f"--move-listen {error}.") from None


def _listening_tls(access: Access) -> ssl.SSLContext:
    """Return settings under which only a caller with a certificate from the hospital's authority can send."""
    assert access.certificate is not None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=access.ca_file)
    context.load_cert_chain(access.certificate, access.key, password="")
    if not access.ca_file:
        context.load_default_certs(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED
    return context
