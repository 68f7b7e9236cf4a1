"""The map family: elementwise ops, view ops, pads, concatenations and gathers.

A *map* evaluates one term (a scalar expression) at each position of a grid. The term may read
elements anywhere in other tensors, so a view op changes only the strides and offset of a read.
"""
