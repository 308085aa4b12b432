"""The data of the demos and examples."""

from fastbdl.datasets.fashion import dress_vs_shirt, fashion_mnist

__all__ = [
    "dress_vs_shirt",
    "fashion_mnist",
]
