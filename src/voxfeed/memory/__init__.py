"""Sizes, system limits, the budget and buffer reuse."""
