"""Runs a project's tests at git revisions, each in the environment that it asks for."""
