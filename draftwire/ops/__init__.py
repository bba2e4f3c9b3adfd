"""What the kernels of every device take and give, and their torch references."""
