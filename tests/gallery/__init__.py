"""Each kind of memory regression, beside its healthy twin. `make gallery` scores the checks."""
