"""A throwaway certificate authority, and a certificate from it for loopback."""

from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization


class Certificates:
    """Writes `ca`, `certificate` and `key` as PEM files into a folder."""

    def __init__(self, folder: Path) -> None:
        self.ca, self.certificate, self.key = (folder / f"{name}.pem" for name in ("ca", "certificate", "key"))
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1", "localhost")
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.certificate)
        # Java reads keys only as PKCS #8.
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
        self.key.touch(0o600)
        self.key.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
