"""Training many small fits as one: each operator works on the tensors of all of them."""
