"""Training several models under one budget, and reporting on them side by side."""
