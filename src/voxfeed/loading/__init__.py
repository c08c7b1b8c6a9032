"""The order, the scheduler, worker processes and DataLoader."""
