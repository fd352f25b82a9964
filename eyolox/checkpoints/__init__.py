"""Checkpoints: the file format, model construction, downloads and pretrained weights."""
