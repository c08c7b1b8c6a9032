"""A regular package, so that one of this name that a library installs cannot take its place in child processes."""
