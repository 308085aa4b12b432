"""Every primitive in plain torch: its definition, and the oracle for the other backends."""
