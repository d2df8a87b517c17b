"""What is made of networks."""
