"""The kinds of instance that the fixture starts. They do not know where they live."""
