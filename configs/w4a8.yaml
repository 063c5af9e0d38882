# Integer-only: int4 weights with learned step sizes, and int8 activations.
version: 1
target: integer
rules:
  - match: "*"
    weights:
      format: int4
      learned: true
    activations:
      format: int8
