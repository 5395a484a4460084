"""A run of layers that turns a step into hidden rows or sampled ids."""
