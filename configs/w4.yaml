# Weights in int4, with a scale and a zero point for each 128 inputs of an output.
version: 1
target: xla
rules:
  - match: "*"
    ops: [dense, conv, experts, tied]
    weights:
      format: int4
      block_size: 128
      symmetric: false
