"""The loop, the step and evaluation, and the state that they keep."""
