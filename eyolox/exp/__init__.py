"""EYOLOX's Exp classes, their datasets, and the Exp loader."""
