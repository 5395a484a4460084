"""What daemons say to each other, and how it becomes bytes. No I/O."""
