"""The host's side of a run, with an encoder that costs nothing."""
