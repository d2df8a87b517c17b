"""Paddle v1 config scripts: our own `trainer_config_helpers`, and what runs a script."""
