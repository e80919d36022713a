"""Sees which of a change's lines a run executes, in all of its processes."""
