"""The backend for Apple GPUs."""
