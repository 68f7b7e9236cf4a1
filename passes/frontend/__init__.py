"""torch.export to torch-dialect MLIR."""
