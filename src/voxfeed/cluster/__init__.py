"""Datasets on a Ray cluster. This needs the `ray` extra."""
