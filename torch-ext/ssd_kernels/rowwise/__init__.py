"""What a model does to each row alone: activations, sums, softmax, and the combination of experts' outputs."""
