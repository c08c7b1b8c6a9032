"""How long the soak is. `SOAK_SECONDS` gives each kind of pipeline that long; without it, every test is brief."""

import os

SECONDS = float(os.environ.get("SOAK_SECONDS") or 0)


def rounds(brief, longest):
    """`brief` without SOAK_SECONDS, rising to `longest` at twenty minutes."""
    return round(brief + (longest - brief) * min(1, SECONDS / 1200))
