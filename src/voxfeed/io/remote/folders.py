"""Listing a folder on a server, which only S3 can do."""

from voxfeed.errors import ReadError
from voxfeed.io import paths
from voxfeed.io.listing import Subfolder, is_clutter
from voxfeed.io.remote import clients, streams
from voxfeed.io.remote.urls import bucket_and_key


def names_in(folder: str) -> list[str]:
    """The visible names by code point, those of folders as Subfolder. A folder that is not there is empty."""
    if paths.is_web(folder):
        raise ReadError(
            f"{paths.without_secrets(folder)}: an HTTP server cannot list a folder. Give vf.open a list of URLs or "
            "the URL of one array (or key=), or name the samples with vf.from_table."
        )
    folder = paths.absolute(folder).rstrip("/")
    return streams.remembered(("names", folder), lambda: _listed(folder))


def _listed(folder: str) -> list[str]:
    key = bucket_and_key(folder)[1]
    prefix, token = key and key + "/", None
    names: list[str] = []
    while True:
        page = clients.list_page(folder, prefix, token)
        names += [Subfolder(inner["Prefix"][len(prefix) : -1]) for inner in page.get("CommonPrefixes", ())]
        names += [found["Key"][len(prefix) :] for found in page.get("Contents", ())]
        if not (token := page.get("NextContinuationToken")):
            # Some tools mark a folder with an empty object of its name, which then comes second.
            return sorted(name for name in dict.fromkeys(names) if name and not is_clutter(name))
