"""Programs that a probe runs on one card. Each exits with 0 only if it computed rightly."""
