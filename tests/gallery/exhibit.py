"""An exhibit is one test that runs twice: healthy, and with its fault put in."""

import os

FAULTS_VARIABLE = "GALLERY_FAULTS"
DEVICE = "virtual:2GiBx2"

EXHIBITS = {}  # test name: (the check that must fire, the instance that it must blame)


def faulty():
    return bool(os.environ.get(FAULTS_VARIABLE))


def exhibit(check, blames):
    """With `check` None, the "fault" is harmless and nothing may fire."""

    def register(test):
        EXHIBITS[test.__name__] = check, blames
        return test

    return register
