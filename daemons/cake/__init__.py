"""Run one language model across several computers."""
