"""Shortcuts. Each runs only where it is known to give the result of the plain path."""
