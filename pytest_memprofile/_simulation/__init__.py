"""Virtual devices. Nothing here imports an engine, and importing this does not import torch."""
