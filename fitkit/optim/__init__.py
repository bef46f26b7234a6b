"""Optimizers, schedulers and the settings that can change while training."""
