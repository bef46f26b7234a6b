"""The built-in callbacks, one to a file."""
