# Weights in int8, with a scale for each output channel.
version: 1
target: xla
rules:
  - match: "*"
    ops: [dense, conv, experts]
    weights:
      format: int8
