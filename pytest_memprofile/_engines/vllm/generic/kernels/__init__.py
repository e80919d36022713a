"""Stand-ins for vLLM's device kernels: each takes the device memory that its kernel does."""
