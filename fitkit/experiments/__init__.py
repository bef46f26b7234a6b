"""Experiments of many fits, built on `Model`."""
