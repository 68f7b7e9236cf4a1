"""The GPUs that run through IREE's hardware abstraction layer (HAL): HIP, Metal and Vulkan."""
