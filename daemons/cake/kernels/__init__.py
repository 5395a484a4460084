"""The operations that a decoder block calls, once for each back end."""
