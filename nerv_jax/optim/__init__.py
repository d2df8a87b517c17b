"""Update rules and schedules, as Optax transformations."""
