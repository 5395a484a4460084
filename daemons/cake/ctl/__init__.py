"""cakectl: talks to a daemon through its control socket."""
