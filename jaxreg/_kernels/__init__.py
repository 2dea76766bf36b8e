"""Kernel functions, their matrices, and the dual problem of a kernel machine."""
