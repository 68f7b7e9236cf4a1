"""The backend of `torch.compile`: it partitions the graphs of Dynamo and compiles each part."""
