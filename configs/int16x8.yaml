# Integer-only: int8 weights on int16 activations, for transformers and recurrent cells.
version: 1
target: integer
rules:
  - match: "*"
    weights:
      format: int8
    activations:
      format: int16
