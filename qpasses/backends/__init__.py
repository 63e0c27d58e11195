"""What is particular to one backend. Only these modules import `executorch.backends`, and lazily."""
