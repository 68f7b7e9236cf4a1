"""The backend for any GPU with a Vulkan driver."""
