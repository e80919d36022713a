"""The probe runs in the process that owns the memory, and says whose each byte is and when."""
