"""Deciding which episodes a run has to read."""
