"""`trainshed-gpu-check`: holds an installed Trainshed to its promises on a real GPU.

It needs only the standard library, and PyTorch for its jobs. Each module of `points` is one group.
"""
