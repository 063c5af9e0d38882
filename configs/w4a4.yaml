# Integer-only: each convolution and dense layer multiplies int4 by int4, with learned step sizes.
# The model's inputs and outputs, and what only adds, pools and tables read, keep 8 bits.
version: 1
target: integer
rules:
  - match: "*"
    weights:
      format: int4
      learned: true
    activations:
      format: int4
      learned: true
