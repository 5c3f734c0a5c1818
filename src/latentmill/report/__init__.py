"""Inspect a published version: the HTML report, the alignment check, and parity with the source."""
