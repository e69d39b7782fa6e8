"""A PACS that speaks DICOMweb: QIDO-RS, WADO-RS and STOW-RS, through dicomweb-client."""

import logging
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import SplitResult

import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset
from pydicom.errors import InvalidDicomError
from requests.adapters import HTTPAdapter, Retry

from dopafed_client.pacs.archive import (
    TIMEOUT,
    UID_OF,
    Access,
    Level,
    Login,
    RequestFailed,
    Unreachable,
    require_few,
    text_of,
)
from dopafed_common.errors import UserError

# Its messages have the queries, and so the patients' ids.
logging.getLogger("dicomweb_client").addHandler(logging.NullHandler())
logging.getLogger("dicomweb_client").propagate = False

_AS_STORED = (("application/dicom", "*"),)
_CONNECT_TIMEOUT = 20.0
_RETRY = Retry(total=8, connect=1, read=1, other=0, status_forcelist=(408, 429, 502, 503, 504), backoff_factor=1)
"""A PACS that says that it is busy is asked again after longer and longer waits, or after as long as it says."""


class _Adapter(HTTPAdapter):
    """Sends each request with our own TLS settings, after the operator's pause."""

    def __init__(self, tls: ssl.SSLContext | None, pause: float) -> None:
        self._tls, self._pause = tls, pause
        super().__init__(max_retries=_RETRY)

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, **options, ssl_context=self._tls)

    def cert_verify(self, *arguments: Any) -> None:
        """Leave the settings as they are. Requests would add its own authorities to the hospital's."""

    def send(self, *arguments: Any, **options: Any) -> requests.Response:
        time.sleep(self._pause)
        return super().send(*arguments, **options)


class DicomWeb:
    """An `Archive` at a DICOMweb root."""

    def __init__(self, address: SplitResult, access: Access, login: Login, tls: ssl.SSLContext | None) -> None:
        if access.move_listen:
            raise UserError("--move-listen is for an address that starts with dicom:// or dicoms://.")
        self._session = session = requests.Session()
        # Neither a proxy that is set for the internet nor a redirect may take patients' data elsewhere.
        session.trust_env, session.max_redirects = False, 0
        session.mount(f"{address.scheme}://", _Adapter(tls, access.pause))
        self._token = login.token
        if login.user and login.password:
            session.auth = login.user.encode(), login.password.encode()  # type: ignore[assignment]
        root, timeout = address.geturl().rstrip("/"), (_CONNECT_TIMEOUT, TIMEOUT)
        try:
            self._client = DICOMwebClient(root, session, permissive_uid=True, timeout=timeout)
        except ValueError:
            raise UserError("The PACS's address cannot be read. Give its host by name.") from None
        self._client.set_http_retry_params(retry=False)  # It would also repeat a request that TLS has refused.

    def find(self, level: Level, keys: Mapping[str, str], fields: Sequence[str]) -> list[Dataset]:
        searches: dict[Level, Callable[..., list[dict[str, Any]]]] = {
            "STUDY": self._client.search_for_studies,
            "SERIES": self._client.search_for_series,
            "IMAGE": self._client.search_for_instances,
        }
        filters = dict(keys)
        path = [filters.pop(keyword) for keyword in list(UID_OF.values())[: list(UID_OF).index(level)]]
        found: list[Dataset] = []
        seen: set[str] = set()
        # Not every PACS says that it has cut a reply short, and one that ignores the offset repeats its first page.
        while True:
            with self._asking():
                page = searches[level](
                    *path, search_filters=filters, fields=[*filters, *fields], offset=len(found) or None
                )
                datasets = [Dataset.from_json(one, bulk_data_uri_handler=lambda *_: b"") for one in page]
            uids = {text_of(one, UID_OF[level]) for one in datasets}
            if uids <= seen:
                return found
            found, seen = found + datasets, seen | uids
            require_few(level, len(found))

    def retrieve(self, study: str, series: str, sop_classes: set[str], keep: Callable[[Dataset], None]) -> None:
        with self._asking():
            instances = self._client.iter_series(study, series, media_types=_AS_STORED)
        while True:
            with self._asking():
                instance = next(instances, None)
            if instance is None:
                return
            keep(instance)

    def store(self, instance: Dataset) -> None:
        with self._asking():
            reply = self._client.store_instances([instance])
        if reply.get("FailedSOPSequence"):
            raise RequestFailed("the PACS has refused to store it")

    def close(self) -> None:
        self._session.close()

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Give a request the current token, and put its failure in words that hold no URL and no header."""
        if self._token:
            self._session.headers["Authorization"] = f"Bearer {self._token()}"
        try:
            yield
        except requests.HTTPError as error:
            status = getattr(error.response, "status_code", 0)
            if status in (401, 403):
                raise UserError(
                    f"The PACS refuses this request (HTTP {status}). Check --user and its password, or the token, and "
                    "what that account may do."
                ) from None
            advice = "; check that the address is its DICOMweb root" * (status in (400, 404))
            raise RequestFailed(f"the PACS answers with HTTP {status}{advice}") from None
        except requests.exceptions.SSLError:
            raise UserError(
                "TLS with the PACS has failed. Give the authority of its certificate with --ca-file, use the name that "
                "the certificate has, and give --certificate if the PACS asks for one."
            ) from None
        except requests.TooManyRedirects:
            raise UserError("The PACS sends the request to another address. Give that address.") from None
        except requests.exceptions.RetryError:
            raise Unreachable(
                "The PACS keeps saying that it is busy. Try again later, with a longer --pause."
            ) from None
        except requests.exceptions.ChunkedEncodingError:
            raise RequestFailed("the PACS has broken off its reply") from None
        except (requests.ConnectionError, requests.Timeout):
            raise Unreachable("The PACS does not answer. Check its address and port, and any firewall.") from None
        except (ValueError, TypeError, KeyError, AttributeError, EOFError, OSError, InvalidDicomError):
            raise RequestFailed(
                "the PACS's reply is not DICOMweb; check that the address is its DICOMweb root"
            ) from None
