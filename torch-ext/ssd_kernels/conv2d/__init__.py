"""The 2-D convolution, as an implicit GEMM on channels-last tensors."""
