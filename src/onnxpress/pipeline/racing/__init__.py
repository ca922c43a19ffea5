"""What `bench` does: each model lives in a process of its own, and they take turns."""
