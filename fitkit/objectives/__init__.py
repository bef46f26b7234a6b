"""Losses, metrics, class weights, and the description of a model's outputs that they share."""
