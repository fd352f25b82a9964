"""Training on YOLOX's trainer: Exps, recipes, safe runs and the fast path."""
