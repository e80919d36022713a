"""`memprofile estimate`: one dry run of an engine's start-up, reduced to a few figures."""
