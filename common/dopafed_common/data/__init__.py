"""Reading images and their labels from disk."""
