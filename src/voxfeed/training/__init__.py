"""Helpers for the training loop."""
