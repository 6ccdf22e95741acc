"""The checks of the gradients of `grouped_gemm`'s matrices and bias."""
