"""Prefect flows. `encode` and its parameters are public; the modules are internal."""

from latentmill.flows.encoding import encode

__all__ = ["encode"]
