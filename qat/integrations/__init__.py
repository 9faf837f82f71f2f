"""What lets other libraries work with our models."""
