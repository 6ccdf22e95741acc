"""Puts Sigstore signatures where `kernels` looks for them. Making one takes an OIDC identity, so the publisher does."""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from .. import inputs
from ..bundle.download import SIGSTORE
from ..errors import Refusal


def place(signatures: Iterable[Path], files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Each signature by its path in the repository, beside the metadata.json among `files` that it speaks of.

    That says nothing of who signed it.
    """
    places = {
        base64.b64encode(hashlib.sha256(data).digest()).decode(): name.removesuffix("metadata.json") + SIGSTORE
        for name, data in files.items()
        if name.endswith("/metadata.json")
    }
    placed: dict[str, bytes] = {}
    for path in signatures:
        data = inputs.read_bytes(path, inputs.SMALL_BYTES)
        name = places.get(_signed_digest(data, path))
        if name is None:
            raise Refusal(f"{path} is the signature of something other than a metadata.json of this bundle")
        if placed.setdefault(name, data) != data:
            raise Refusal(f"{path} is a second signature for {name}, and `kernels` reads only one")
    return placed


def _signed_digest(data: bytes, path: Path) -> str:
    try:
        data.decode()  # `kernels` reads no other encoding
        if data.startswith(b"\xef\xbb\xbf"):
            raise ValueError("it starts with a byte order mark")
        return str(inputs.parse_json(data)["messageSignature"]["messageDigest"]["digest"])
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(f"{path} is not a Sigstore bundle in plain UTF-8, as `sigstore sign` writes") from error
