"""Which node holds which layers. No I/O."""
