"""`eyolox predict`: the prediction loop, and the writers of its results."""
