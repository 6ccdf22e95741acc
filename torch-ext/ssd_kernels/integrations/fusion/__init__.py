"""A torch.compile backend that folds what follows a matrix product into the GEMM's epilogue."""
