# Weights in int8, with a scale for each output channel.
version: 1
target: xla
rules:
  - match: "*"
    ops: [dense, conv, experts, tied]
    weights:
      format: int8
