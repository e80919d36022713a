"""The gate's own requests, which take an engine to everything that it admits."""
