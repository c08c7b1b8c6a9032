"""Objects that are kept with a Content-Encoding. Their ranges count encoded bytes, so they are fetched whole."""

import zlib
from collections.abc import AsyncGenerator

from voxfeed.io.paths import split_mark
from voxfeed.io.remote.clients import PIECE, Answer
from voxfeed.io.remote.retrying import Failure

_GZIP = b"\x1f\x8b"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# Other words, such as "utf-8" and "aws-chunked", are left in this header by mistake.
_CODINGS = {"gzip", "x-gzip", "deflate", "br", "zstd", "compress"}


def coding_of(answer: Answer) -> str:
    named = answer.headers.get("content-encoding", "").lower().replace(",", " ").split()
    return ", ".join(filter(_CODINGS.__contains__, named))


def is_encoded(name: str, answer: Answer, head: bytes) -> bool:
    """Not where the header only describes a file such as a.nii.gz, or is not true. `head` starts the body."""
    if (coding := coding_of(answer)) not in ("gzip", "x-gzip"):
        return bool(coding)
    if not head.startswith(_GZIP):
        return False
    try:
        return not is_gzip_name(name) or zlib.decompressobj(_GZIP_OR_ZLIB).decompress(head, len(_GZIP)) == _GZIP
    except zlib.error:
        return False


def is_gzip_name(name: str) -> bool:
    return split_mark(name)[0].lower().endswith(".gz")


async def decoded(answer: Answer) -> AsyncGenerator[bytes, None]:
    """The body of a whole object, in pieces. The S3 client has no option for this."""
    coding = coding_of(answer)
    if coding not in ("", "gzip", "x-gzip", "deflate"):
        raise Failure(f"its Content-Encoding is {coding}, and only gzip and deflate are decoded", lasting=True)
    stream = None
    while data := await answer.read(PIECE):
        if not coding:
            yield data
        while coding and data:
            if stream is None or stream.eof:  # gzip may have several members
                stream = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = stream.decompress(data, PIECE)
            except zlib.error as error:
                raise Failure(f"its Content-Encoding is {coding}, but: {error}", lasting=True) from None
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
            yield piece
    if stream and not stream.eof:
        raise Failure("the answer ended early")
