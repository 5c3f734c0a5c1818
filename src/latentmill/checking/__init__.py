"""Checks on a published version: `verify`, parity with the source, and the alignment check."""
