"""Throwaway credentials, made with the openssl command."""

import secrets
import subprocess
from pathlib import Path


def certificate(folder, name, *addresses, signer=None):
    """Returns the paths of the certificate and its key. Without a signer it is its own authority."""
    chain, key = Path(folder, f"{name}.crt"), Path(folder, f"{name}.key")
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-days",
        "2",
    ]
    command += ["-subj", f"/CN={name}", "-keyout", key, "-out", chain]
    if addresses:
        command += ["-addext", "subjectAltName=" + ",".join(f"IP:{address}" for address in addresses)]
    if signer:
        command += ["-CA", signer[0], "-CAkey", signer[1]]
    subprocess.run(command, check=True, capture_output=True)
    return chain, key


def token(folder, name="token"):
    path = Path(folder, name)
    path.write_text(secrets.token_hex(16) + "\n")
    return path
