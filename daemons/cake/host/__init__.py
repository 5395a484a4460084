"""What this machine has: CPUs, memory, GPUs and standard folders."""
