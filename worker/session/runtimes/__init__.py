"""TVM, PyTorch and numpy, as far as they are installed."""
