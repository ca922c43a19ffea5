"""Locks, scratch folders and failed writes, the same on every system."""
