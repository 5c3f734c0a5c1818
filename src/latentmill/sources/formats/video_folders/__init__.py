"""Folders of videos, with actions in the files beside them."""
