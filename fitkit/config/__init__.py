"""The validated arguments of `compile` and `fit`."""
