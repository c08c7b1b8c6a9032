"""Geometry and intensity, as edits to a plan."""
