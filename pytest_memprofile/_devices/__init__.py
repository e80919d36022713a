"""Which device a run uses, decided without importing torch or touching the device."""
