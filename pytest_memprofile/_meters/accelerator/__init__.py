"""One meter for NPUs and GPUs, whose caching allocators keep the same statistics."""
