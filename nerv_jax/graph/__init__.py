"""The structure: wiring checks, the schedule, and execution."""
