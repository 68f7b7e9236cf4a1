"""Kernel generators and the builder that they share."""
