"""The `torch.compile` backend, which partitions Dynamo's graphs and compiles each segment."""
