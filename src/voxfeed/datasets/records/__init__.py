"""Records from file patterns and tables."""
