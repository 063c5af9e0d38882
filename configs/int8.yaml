# Integer-only: int8 from input to output, with scales that every runtime rounds alike.
version: 1
target: integer
# In training, each activation range keeps this share of itself at every step.
range_momentum: 0.99
rules:
  - match: "*"
    weights:
      format: int8
    activations:
      format: int8
