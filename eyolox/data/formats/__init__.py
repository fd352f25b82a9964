"""A reader module for each label format, with `SUFFIX`, `find_labels` and `read_splits`."""
