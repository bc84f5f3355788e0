"""The op library: the tensor operations of any source format, in terms of the Graph's few."""
