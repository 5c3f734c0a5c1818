"""Checks on a published version: `verify`, parity with the source, `compare`, and the alignment check."""
