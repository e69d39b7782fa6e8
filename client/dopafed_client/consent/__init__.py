"""What the hospital has agreed to, and what it has spent."""
