"""The step compiler: a traced step, its derivatives, and where each of its operations runs."""
