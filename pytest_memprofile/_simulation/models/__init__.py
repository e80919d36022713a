"""Models for a dry run: configs with no weights, and stand-ins for what else they lack."""
