"""Any GPU with a Vulkan driver."""
