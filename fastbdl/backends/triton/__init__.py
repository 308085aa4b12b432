"""Triton kernels for CUDA float32, which also run on the CPU in Triton's interpreter."""
