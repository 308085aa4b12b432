"""Drop-in PyTorch ops."""
