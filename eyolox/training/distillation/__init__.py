"""The automatic teacher and the losses of knowledge distillation."""
