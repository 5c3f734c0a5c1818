"""The nouns that every layer shares. Imports no other layer and no torch."""

RELEASE = "0.2.0"
