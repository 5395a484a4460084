"""The chat page, the cluster page, and the admin API behind it."""
