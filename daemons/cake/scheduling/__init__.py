"""Which tokens run next and which KV pages they use. No I/O."""
