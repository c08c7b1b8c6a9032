"""Plans: a source and a flat tuple of steps. `steps` builds them, and `execute` has the kernels run them."""
