"""The alignment check: whether actions, state and frames that share a row belong to the same moment."""
