"""Judges step plans on a pretrained image model and on the mini models."""
