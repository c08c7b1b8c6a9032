"""The state of objects on a server."""

import zlib

from voxfeed.datasets.wording import warn
from voxfeed.formats import remote_sources
from voxfeed.formats.zarr_tree import node_at
from voxfeed.io import paths
from voxfeed.io.remote import clients, objects
from voxfeed.io.remote.urls import bucket_and_key
from voxfeed.util.threads import overlapped

Stamp = tuple[str, int, int]


def remote_stamps(url: str) -> list[Stamp]:
    source = remote_sources.source_at(paths.absolute(url))
    if source.folder and not paths.is_web(source.folder):
        return _under(source.folder)
    if source.folder:
        warn(
            f"{paths.without_secrets(source.folder)}: an HTTP server cannot list a Zarr store, so the cache cannot "
            "tell when its chunks change. If they do, change the cache's version=."
        )
        files = list(getattr(node_at(source.folder), "files", ()))
    else:
        files = [source.file] if source.file else overlapped(objects.file_at, list(source.paths))
    return [(file.path, file.size, file.modified_ns) for file in files]


def _under(folder: str) -> list[Stamp]:
    bucket, key = bucket_and_key(folder.rstrip("/"))
    token, inner = None, list[str]()
    stamps: list[Stamp] = []
    while True:
        page = clients.list_page(folder, key and key + "/", token)
        inner += [f"s3://{bucket}/{each['Prefix']}" for each in page.get("CommonPrefixes", ())]
        for found in page.get("Contents", ()):
            version = zlib.crc32(f"{found.get('ETag')} {found.get('LastModified')}".encode())
            stamps.append((f"s3://{bucket}/{found['Key']}", found["Size"], version))
        if not (token := page.get("NextContinuationToken")):
            return stamps + [stamp for below in overlapped(_under, inner) for stamp in below]
