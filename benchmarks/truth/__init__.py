"""The dry run against start-up figures that engines logged on real devices."""
