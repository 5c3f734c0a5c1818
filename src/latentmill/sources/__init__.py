"""Reading episodes.

A new format is one module in `formats` and one row of `registry.FORMATS`. Its `Source.evidence` ranks it in detection,
and `read_errors.require` imports a library that only it needs.
"""
