"""What both daemons need: settings, logs, children and the control socket."""
