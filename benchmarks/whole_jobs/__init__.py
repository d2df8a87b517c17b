"""Short jobs, timed from the start of a process to its end."""
