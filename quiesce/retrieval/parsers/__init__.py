"""Converting pages and files to text."""
