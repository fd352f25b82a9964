"""Label readers, dataset validation and metrics. Does not import torch."""
