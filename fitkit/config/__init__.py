"""What `compile` and `fit` were told, checked."""
