"""Telling the user which sample and step an error came from."""


def name_origin(error: BaseException, origin: str) -> None:
    """Adds to the message where it is plain text, and as a note otherwise. The type and traceback stay."""
    # The samples of one volume share its error, and the first of them is enough.
    kind = origin.rstrip("0123456789")
    if kind in getattr(error, "_voxfeed_origins", ()):
        return
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]}\n[{origin}]",)
    else:
        error.add_note(f"[{origin}]")
    vars(error).setdefault("_voxfeed_origins", []).append(kind)
