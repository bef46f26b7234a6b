"""A complete, plain training library. Start reading at `loop.py`."""
