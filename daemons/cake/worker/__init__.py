"""cake-worker: holds tensors and makes no decision."""
