"""The back end for NVIDIA cards: Triton kernels, checked against the reference as they load."""
