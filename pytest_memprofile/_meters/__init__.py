"""Meters count bytes on a device. Importing this package does not import torch."""
