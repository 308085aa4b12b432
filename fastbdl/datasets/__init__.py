"""The data of the demos and examples."""

from fastbdl.datasets.fashion import dress_vs_shirt, fashion_mnist
from fastbdl.datasets.sine import SineNet, sine_data

__all__ = [
    "SineNet",
    "dress_vs_shirt",
    "fashion_mnist",
    "sine_data",
]
