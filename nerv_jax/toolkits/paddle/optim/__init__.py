"""Paddle v1's update methods, learning-rate schedules and model averaging."""
