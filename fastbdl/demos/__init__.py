"""The experiments that `fastbdl demo` runs."""
