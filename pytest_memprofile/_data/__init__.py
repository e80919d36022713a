"""Frozen, serialisable data that the other packages pass along. Nothing here imports torch."""
