"""Image reading, resizing and drawing. Does not import torch."""
