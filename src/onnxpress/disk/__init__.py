"""Portable file locks, scratch folders, atomic writes and the user's cache."""
