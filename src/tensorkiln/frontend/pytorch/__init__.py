"""PyTorch's graphs of ATen ops, as a table over the op library."""
