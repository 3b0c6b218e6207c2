"""The gateway's check of an ACS3-HMAC-SHA256 signature, written apart from the SDK's signer."""

import hashlib
import hmac
import re
from urllib.parse import quote

from tests.engines.faults import Refusal

_AUTHORIZATION = r"ACS3-HMAC-SHA256 Credential=([^,]+),SignedHeaders=([^,]+),Signature=(\w+)"


def verify(method, path, query, headers, body, *, key_id, secret, token):
    found = re.fullmatch(_AUTHORIZATION, headers.get("Authorization", ""))
    if not found:
        raise Refusal(400, "IncompleteSignature", "The signature does not conform to standards.")
    if found[1] != key_id:
        raise Refusal(404, "InvalidAccessKeyId.NotFound", "Specified access key is not found.")
    names = found[2].split(";")
    must_sign = {"host"} | {name.lower() for name in headers if name.lower().startswith("x-acs-")}
    if not must_sign <= set(names):
        raise Refusal(400, "IncompleteSignature", "A header is not signed.")
    canonical = "\n".join(
        [
            method,
            path,
            "&".join(f"{name}={quote(query[name], safe='')}" for name in sorted(query)),
            "".join(f"{name}:{headers[name].strip()}\n" for name in names),
            found[2],
            hashlib.sha256(body).hexdigest(),
        ]
    )
    text = "ACS3-HMAC-SHA256\n" + hashlib.sha256(canonical.encode()).hexdigest()
    if hmac.new(secret.encode(), text.encode(), "sha256").hexdigest() != found[3]:
        # The echo holds the key's id and the STS token, which a client must keep out of its logs.
        message = f"The signature does not match. The server's canonical request is [{canonical}]"
        raise Refusal(400, "SignatureDoesNotMatch", message)
    if headers.get("x-acs-security-token") != token:
        raise Refusal(400, "InvalidSecurityToken.Malformed", "The security token is malformed.")
