"""Collating, padding, and moving batches to a device."""
