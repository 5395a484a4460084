"""The error that daemons and cakectl share. Nothing is imported, so cakectl starts quickly."""


class CommandError(Exception):
    """A command failed. The message is for whoever gave it."""
