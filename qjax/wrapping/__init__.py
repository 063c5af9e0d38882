"""What wrapping means, whichever framework holds the model: its arguments, ranges and steps."""
