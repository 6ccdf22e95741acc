"""`ssd-qualify tune`: times the GEMM routes that compete for a product, and writes the table that selects them."""
