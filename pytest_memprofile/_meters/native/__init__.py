"""The allocator wrapper behind the CPU meter and the virtual device."""
