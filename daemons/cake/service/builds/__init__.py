"""Which build of torch serves on a node: probing each, agreeing on one, and saying why."""
