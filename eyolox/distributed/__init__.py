"""Launching training and evaluation jobs: options, processes, ranks and signals."""
