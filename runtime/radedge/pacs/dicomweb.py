"""A PACS by DICOMweb (PS3.18): QIDO-RS, WADO-RS and STOW-RS."""

from __future__ import annotations

import base64
import logging
import os
import re
import ssl
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from email.message import Message
from functools import partial
from http import HTTPStatus
from http.client import responses
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from dicomweb_client import DICOMwebClient
from pydicom import dcmread, uid
from pydicom.tag import Tag
from requests.adapters import HTTPAdapter

from radedge.errors import UsageError
from radedge.pacs.base import MOST_MATCHES, NO_STUDY, UNIQUE, Keep, Level, Match, Pacs, Reply
from radedge.pacs.network import DUPLICATE, NETWORK_SECONDS, DeniedError, PacsError, UnreachableError
from radedge.pacs.scp import Limits
from radedge.readers.faults import quiet

log = logging.getLogger(__name__)
# It logs every page's warning, which is the server's own text.
logging.getLogger("dicomweb_client").addHandler(logging.NullHandler())

_AS_STORED = 'multipart/related; type="application/dicom"; transfer-syntax=*'
_NO_QUERIES = HTTPStatus.FORBIDDEN, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED
_NEVER_CHUNKED = 1 << 40  # Some servers take no request that does not give its length.
_TIMEOUTS = 10, NETWORK_SECONDS  # To connect, and between bytes.
_CHUNK, _LONGEST_HEAD = 1 << 20, 1 << 16


def origin_of(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def check_url(url: str) -> str:
    """No message quotes it, as it may hold a secret."""
    if "@" in url or "?" in url or "#" in url:
        raise UsageError(
            "The DICOMweb address has a user, a password or a query in it, which others on this machine can "
            "see. Leave that out, and set RADEDGE_PACS_USER and RADEDGE_PACS_PASSWORD, or RADEDGE_PACS_TOKEN."
        )
    with suppress(ValueError):  # Its port is no number.
        scheme, host, _ = origin_of(url)
        if scheme in ("http", "https") and host and not re.search(r"[\s{}]", url):
            return urlsplit(url).geturl().rstrip("/").removesuffix("/studies")
    raise UsageError("The DICOMweb address is not valid. Give one such as https://pacs.example/dicom-web.")


def authorization(prefix: str) -> str | None:
    """The header's value, from the variables that have this prefix."""
    token, user, password = (os.environ.get(f"{prefix}_{name}", "") for name in ("TOKEN", "USER", "PASSWORD"))
    if (token and user) or (password and not user):
        raise UsageError(f"Set either {prefix}_TOKEN, or {prefix}_USER with {prefix}_PASSWORD.")
    if token := token.strip().removeprefix("Bearer "):
        if not re.fullmatch(r"[!-~]+", token):
            raise UsageError(f"{prefix}_TOKEN has a space or a character that no token has. Set it again.")
        return f"Bearer {token}"
    return f"Basic {base64.b64encode(os.fsencode(f'{user}:{password}')).decode()}" if user else None


class DicomWeb(Pacs):
    particulars = "its address, which ends where /studies would follow"
    connections = 4

    def __init__(self, url: str, patience: float, tls: ssl.SSLContext, variables: str) -> None:
        """``variables`` is the prefix of those that hold its credentials."""
        super().__init__(check_url(url), patience)
        self._tls, self._variables, self._authorization = tls, variables, authorization(variables)
        self._local = threading.local()
        self._sessions: list[_Session] = []
        scheme, host, _ = origin_of(self.address)
        if self._authorization and scheme == "http" and not re.fullmatch(r"localhost|127[\d.]+|::1", host):
            log.warning("The credentials go to %s unencrypted. Use https if the PACS offers it.", host)

    def find(self, level: Level, keys: Match, expected: int | None = None) -> Reply:
        client, filters = self._client(), {name: value for name, value in keys.items() if value}
        search: Any = client.search_for_studies
        if level == "SERIES":
            search = partial(client.search_for_series, filters.pop(UNIQUE["STUDY"]))
        elif level == "IMAGE":
            study, series = filters.pop(UNIQUE["STUDY"]), filters.pop(UNIQUE["SERIES"])
            search = partial(client.search_for_instances, study, series)
        tags = {name: f"{Tag(name):08X}" for name in keys}
        fields = [tag for name, tag in tags.items() if not keys[name]]
        found: dict[str, Match] = {}
        offset, cut = 0, False
        # The server chooses the size of a page. The library's own paging never ends if it ignores the offset.
        while len(found) < MOST_MATCHES:
            with self._faults():
                page = search(offset=offset or None, fields=fields, search_filters=filters)
                matches = [{name: _text(each, tag) for name, tag in tags.items()} for each in page]
            new = {each[UNIQUE[level]]: each for each in matches if each[UNIQUE[level]] not in found}
            repeats = sum(each[UNIQUE[level]] in found for each in matches)
            cut |= bool(new and repeats)  # The order changed between pages, so others may have been missed.
            found |= new
            offset += len(page)
            if not new or (expected is not None and len(found) >= expected):
                return Reply(list(found.values()), cut)
        return Reply(list(found.values()), True)

    def fetch(
        self,
        study: str,
        series: str,
        uids: Sequence[str],
        classes: Collection[str],
        limits: Limits,
        keep: Keep,
    ) -> None:
        """The library would hold copies of a volume in memory, and take a cut reply for a whole one."""
        self._client()
        url = f"{self.address}/studies/{study}/series/{series}"
        for own in uids or [""]:
            with self._faults():
                response = self._local.session.get(
                    f"{url}/instances/{own}" if own else url, headers={"Accept": _AS_STORED}, stream=True
                )
            with response:
                self._save(self._body(response), limits, keep, own)

    def store(self, files: Mapping[Path, uid.UID]) -> Iterator[tuple[Path, str | None]]:
        for file, sop_class in files.items():
            try:
                with quiet:
                    dataset = dcmread(file)
            except Exception:  # pydicom has no one error for a bad file.
                yield file, f"cannot be sent {file}, which is damaged"
                continue
            with self._faults(), quiet:
                try:
                    answer = self._client().store_instances([dataset])
                except requests.HTTPError as error:
                    if error.response is None or error.response.status_code != HTTPStatus.CONFLICT:
                        raise
                    refused = not re.search(rf"00081197\D+{DUPLICATE}\b", error.response.text)
                else:  # Status 202 tells of a failure only in its body.
                    failures = answer.get("FailedSOPSequence") or ()
                    refused = any(each.get("FailureReason") != DUPLICATE for each in failures)
            yield file, f"refused {sop_class.name}" if refused else None

    def check(self) -> None:
        self._client()
        with self._faults():
            response = self._local.session.get(
                f"{self.address}/studies?StudyInstanceUID={NO_STUDY}",
                headers={"Accept": "application/dicom+json"},
            )
            if response.status_code not in _NO_QUERIES:
                response.raise_for_status()

    def close(self) -> None:
        super().close()
        for session in self._sessions:
            session.close()

    def _client(self) -> DICOMwebClient:
        """This thread's."""
        if not hasattr(self._local, "client"):
            self._local.session = _Session(self.address, self._tls, self._authorization)
            self._sessions.append(self._local.session)
            self._local.client = DICOMwebClient(
                self.address, self._local.session, chunk_size=_NEVER_CHUNKED, permissive_uid=True
            )
            self._local.client.set_http_retry_params(retry=False)
        client: DICOMwebClient = self._local.client
        return client

    def _body(self, response: requests.Response) -> Iterator[bytes | None]:
        with self._faults():
            response.raise_for_status()
            kind = Message()
            kind["Content-Type"] = response.headers.get("Content-Type", "")
            if boundary := kind.get_boundary():
                yield from split_parts(response.iter_content(_CHUNK), boundary.encode())
            elif kind.get_content_type() == "application/dicom" and "Content-Length" in response.headers:
                yield from response.iter_content(_CHUNK)
                yield None
            else:
                raise ValueError("it is not DICOM")

    def _save(self, body: Iterator[bytes | None], limits: Limits, keep: Keep, own: str) -> None:
        for first in body:
            descriptor, name = tempfile.mkstemp(dir=limits.folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    piece = first
                    while piece is not None:
                        if self._closing.is_set():
                            raise PacsError("the run was stopped")
                        limits.check(file.tell() + len(piece))
                        file.write(piece)
                        piece = next(body)
                keep(Path(name), own)
            finally:
                Path(name).unlink(missing_ok=True)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        """The server's own words are dropped, as they can quote a request or name a patient."""
        try:
            yield
        except PacsError:
            raise
        except requests.HTTPError as error:
            status = 0 if error.response is None else error.response.status_code
            if status == HTTPStatus.UNAUTHORIZED:
                names = f"{self._variables}_USER and {self._variables}_PASSWORD, or {self._variables}_TOKEN"
                cause = "refused the credentials. Check" if self._authorization else "wants credentials. Set"
                raise DeniedError(f"{self.address} {cause} {names}") from None
            raise PacsError(
                f"{self.address} answered {status} {responses.get(status, '')}".rstrip()
            ) from None
        except (requests.ConnectionError, requests.Timeout) as error:
            raise UnreachableError(f"{self.address} cannot be reached ({_cause(error)})") from None
        except requests.exceptions.ChunkedEncodingError:
            raise PacsError(f"{self.address} broke off") from None
        except MemoryError:
            raise
        except Exception:  # Parsers fail on a bad reply in every possible way.
            raise PacsError(f"{self.address} gave a reply that is cut short, or is not DICOMweb") from None


def split_parts(chunks: Iterable[bytes], boundary: bytes) -> Iterator[bytes | None]:
    """The bodies of a multipart message (RFC 2046) in pieces, with None after each that is whole."""
    delimiter, data, state = b"\r\n--" + boundary, b"\r\n", "preamble"
    for chunk in chunks:
        data += chunk
        while state != "epilogue":
            if state == "head" and data.startswith(b"--"):
                state = "epilogue"
            elif state == "head":
                if (end := data.find(b"\r\n\r\n")) < 0:
                    break
                data, state = data[end + 4 :], "body"
            else:
                found = data.find(delimiter)
                end = found if found >= 0 else max(len(data) - len(delimiter), 0)
                if state == "body":
                    yield from (data[:end], None) if found >= 0 else (data[:end],)
                if found < 0:
                    data = data[end:]
                    break
                data, state = data[end + len(delimiter) :], "head"
        if len(data) > _LONGEST_HEAD:
            break
    if state != "epilogue":
        raise ValueError("the message has no end")


class _Session(requests.Session):
    """Talks to one server and no other: not to a proxy, nor to wherever it redirects."""

    def __init__(self, url: str, tls: ssl.SSLContext, authorization: str | None) -> None:
        super().__init__()
        self._url, self.trust_env, self.max_redirects = url, False, 5
        self.mount("https://", _TlsAdapter(tls))
        self.headers["Accept-Encoding"] = "identity"  # Zipping pixels is slower than a hospital's network.
        if authorization:
            self.headers["Authorization"] = authorization

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        request.headers.pop("Host", None)  # The library's lacks the port.
        return super().send(request, **options | {"timeout": _TIMEOUTS})

    def get_redirect_target(self, resp: requests.Response) -> str | None:
        target = super().get_redirect_target(resp)
        if target and (there := origin_of(urljoin(resp.url, target))) != origin_of(self._url):
            resp.close()
            elsewhere = "{}://{}:{}".format(*there)
            raise DeniedError(f"{self._url} redirects to {elsewhere}. If that is the PACS, give its address")
        if target and resp.request.method != "GET" and resp.status_code not in (307, 308):
            resp.close()  # It would become a GET, whose success would pass for a store.
            raise DeniedError(f"{self._url} redirects what is stored. Give the address that it has now")
        return target


class _TlsAdapter(HTTPAdapter):
    """Trusts what the context does. requests would add its own list of authorities."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__()
        self._tls = tls

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {"ssl_context": self._tls, "cert_reqs": "CERT_REQUIRED"}

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        pass


def _text(match: Mapping[str, Any], tag: str) -> str:
    values = (match.get(tag) or {}).get("Value") or ()
    return "\\".join(str(value) for value in values if value is not None).strip(" \0")


def _cause(error: BaseException) -> str:
    """The system's words, from under the layers of two libraries."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}; see --tls-ca"
    return getattr(error, "strerror", None) or "no answer"
