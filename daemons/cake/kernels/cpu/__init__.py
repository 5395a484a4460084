"""The tuned CPU back end: numba drivers around generated vector code."""
