"""Everything that knows about pytest. Only `options` is imported by a run that is not gated."""
