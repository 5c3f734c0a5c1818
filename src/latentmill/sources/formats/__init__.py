"""The source formats: a module for each, and a folder for each family."""
