"""TLS from the files that the user names."""

from __future__ import annotations

import ssl
from dataclasses import dataclass
from pathlib import Path

from radedge.errors import UsageError


@dataclass(frozen=True)
class Tls:
    certificate: Path | None
    """A caller may have none."""
    key: Path | None
    authority: Path | None
    """It must have signed every peer's certificate. With none, the system's certificate authorities verify
    the destination, and callers need no certificate."""

    def context(self, *, server: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, password=b"")  # Never a prompt.
            if self.authority:
                context.load_verify_locations(self.authority)
                context.verify_mode = ssl.CERT_REQUIRED
            elif not server:
                context.load_default_certs()
        except OSError as error:
            files = ", ".join(map(str, filter(None, (self.certificate, self.key, self.authority))))
            raise UsageError(
                f"{files}: TLS cannot use them ({error.strerror}). Give PEM files with no password."
            ) from None
        return context
