"""What runs a model, apart from its format."""
