"""Keeps passwords and queries out of names.

A URL that has either is known by its plain form and a mark. What the mark stands for stays in this process, so it
is in no message, key or pickle. The mark is the same for a URL that has been signed anew.
"""

import base64
import hashlib
import re
import urllib.parse
from typing import NamedTuple

from voxfeed.errors import ReadError, UsageError
from voxfeed.io.paths import MARK, is_web, split_mark

# The parameters with which S3, CloudFront, Google Cloud Storage and Azure sign. Any other may select the content.
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eptvr]|spr|sip|srt|ss|sk[a-z]{1,3})=.*",
    re.IGNORECASE,
)
_IS_SIGNED = re.compile(r"(^|&)(x-amz-signature|x-goog-signature|signature|sig)=", re.IGNORECASE)
_UNQUOTED = "%/:@!$&'()*+,;=?~"
_is_plain = re.compile(r"[\w./-]*", re.ASCII).fullmatch


class Address(NamedTuple):
    """What a request over HTTP is sent with."""

    url: str
    headers: dict[str, str]


_hidden: dict[str, tuple[str, str]] = {}


def name_of(typed: str) -> str:
    """The name of a URL, which is its own name if it is one already."""
    scheme, _, rest = typed.partition("://")
    scheme = scheme.lower()
    if not is_web(typed):
        return _bucket_name(scheme, rest)
    plain, mark = split_mark(typed)
    try:
        parts = urllib.parse.urlsplit(plain)
        is_whole = bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:  # which part is the password is unknown, so none is shown
        raise UsageError(f"An {scheme}:// URL has no valid host and port. In a password, write / as %2F and # as %23.")
    login, _, host = parts.netloc.rpartition("@")
    name = f"{scheme}://{host}{parts.path}"
    if not login and not parts.query:
        return name + mark
    selecting = parts.query.split("&")
    if _IS_SIGNED.search(parts.query):
        selecting = [parameter for parameter in selecting if not _SIGNING.fullmatch(parameter)]
    described = ascii((name, login.partition(":")[0], selecting))
    mark = MARK + hashlib.blake2b(described.encode(), digest_size=8).hexdigest()
    _hidden[mark] = (login, parts.query)
    return name + mark


def address_of(name: str) -> Address:
    plain, mark = split_mark(name)
    if mark and mark not in _hidden:
        raise ReadError(
            f"{name}: its URL had a password or a query, which never leaves the process that opened it. "
            'Call vf.open with the URL in this process too; if a loader\'s worker opened it, use workers="threads".'
        )
    login, query = _hidden[mark] if mark else ("", "")
    *origin, path = [*plain.split("/", 3), ""][:4]
    url = "/".join([*origin, quoted(path + (query and "?" + query))])
    if not login:
        return Address(url, {})
    pair = urllib.parse.unquote_to_bytes(login if ":" in login else login + ":")
    return Address(url, {"Authorization": "Basic " + base64.b64encode(pair).decode()})


def quoted(target: str) -> str:
    """Quotes just what a request cannot hold, since a signature covers the very spelling."""
    return target if _is_plain(target) else urllib.parse.quote(target, _UNQUOTED, errors="surrogateescape")


def bucket_and_key(name: str) -> tuple[str, str]:
    bucket, _, key = name.removeprefix("s3://").partition("/")
    return bucket, key


def _bucket_name(scheme: str, rest: str) -> str:
    if scheme != "s3":
        raise ReadError(
            f"{scheme}:// URLs are not supported, only s3://, http:// and https://. "
            "Use the store's HTTPS address or S3 endpoint, or mount it and open that path."
        )
    if not re.fullmatch(r"[\w.-]+", rest.partition("/")[0]) or _IS_SIGNED.search(rest.partition("?")[2]):
        raise UsageError(
            "An s3:// URL is s3://bucket/key, without credentials or a port. Give those in AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or in ~/.aws."
        )
    return f"s3://{rest}"
