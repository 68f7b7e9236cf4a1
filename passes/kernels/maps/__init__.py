"""Maps: each element of the result is a term in elements that lie anywhere in other tensors."""
