"""The kinds of instance that the fixture starts. They do not know where they live."""

# An instance's own code is called through these, whatever package it is from.
AROUND_INSTANCES = ("pytest_memprofile._engines", "pytest_memprofile._probe")
