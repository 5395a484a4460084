"""Authenticated links between daemons."""
