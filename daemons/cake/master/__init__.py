"""cake-master: makes every decision and holds no tensor."""
