"""Text generation on compiled graphs."""
