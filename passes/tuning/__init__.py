"""What can be tuned, its candidates, and the file that keeps the winners."""
