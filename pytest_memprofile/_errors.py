"""The exceptions and warnings that users see."""


class MemprofileError(Exception):
    """Bad input, or a measurement that could not be made. Names the cause and the remedy."""


class InstanceError(MemprofileError):
    """An instance's own process died, hung, or raised something that cannot be rebuilt here."""


class MemoryGateFailure(AssertionError):
    """A test's instances failed at least one check."""


class NoWeights(MemprofileError):
    """Something other than an engine asked a dry run for a model's weights."""


class MemprofileWarning(UserWarning):
    """A check's finding that does not fail its test. pytest's warning filters can name it."""


class BaselineWarning(MemprofileWarning):
    """A finding that recording the baseline would put an end to."""


class CheckWarning(MemprofileWarning):
    """Any other finding that does not fail its test."""
