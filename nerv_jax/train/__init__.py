"""Steps, epochs, run folders, resuming and sharding."""
