"""A fault in a measurement fails the test with one line. Its traceback goes to the log."""

import logging
import traceback

from pytest_memprofile._errors import MemprofileError

_log = logging.getLogger("pytest_memprofile")
_logged: set[str] = set()


def logged(what_failed: str, error: BaseException) -> str:
    """Returns that line."""
    is_ours = isinstance(error, MemprofileError)  # and so says all that there is to say
    text = f"{what_failed}: {error if is_ours else f'{type(error).__name__}: {error}'}"
    if not is_ours and text not in _logged:  # a fault in a layer comes again with every layer
        _logged.add(text)
        # As text: a record with `exc_info` would keep the frames' tensors alive.
        _log.error("%s\n%s", text, "".join(traceback.format_exception(error)).rstrip())
    return text
