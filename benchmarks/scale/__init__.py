"""Many episodes, and many workers."""
