"""Converting, checking, splitting and batching the user's data."""
