"""The generic device: CPU tensors, counted by the native meter against a declared size."""
