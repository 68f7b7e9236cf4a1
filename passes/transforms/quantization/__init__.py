"""The pass from quantize and dequantize ops to integer kernels and packed weights."""
