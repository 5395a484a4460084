"""cake-node: probes the GPU, settles which build serves, and runs the daemon."""
