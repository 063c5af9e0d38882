# int8 weights by output channel, and int8 activations by row, scaled in each call.
version: 1
target: xla
rules:
  - match: "*"
    ops: [dense, conv, experts, tied]
    weights:
      format: int8
    activations:
      format: int8
