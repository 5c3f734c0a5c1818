"""The audit: idle frames, near-duplicates, odd episodes and shifted actions, from the stored dataset alone."""
