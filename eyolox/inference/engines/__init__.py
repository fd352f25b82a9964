"""The detection graph, and the engines that run it."""
