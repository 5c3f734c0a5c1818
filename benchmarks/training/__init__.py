"""Loading windows for a trainer."""
