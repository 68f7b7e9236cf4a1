"""What the GPU devices share: sessions, staging buffers and timing."""
