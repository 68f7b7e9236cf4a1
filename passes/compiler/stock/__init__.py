"""Programs that IREE lowers whole: the `stock` baseline, foreign `.mlir` and plain `.vmfb`."""
