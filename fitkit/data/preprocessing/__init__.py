"""Turning raw tables, arrays and text labels into the numbers that a module trains on."""
