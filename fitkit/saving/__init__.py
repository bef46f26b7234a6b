"""Saved models and checkpoints: what they hold, and the checks before they load."""
