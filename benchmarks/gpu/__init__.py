"""`make gpu-check`, and the time that Python takes for each token."""
